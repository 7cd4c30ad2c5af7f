"""The tables that a sweep prints, at 80 columns."""

import re

import pytest
from language_frames import SLIDING, extend, text
from run_frames import printed, run, score, vit

SPECS = [
    "rope",
    "randomized(max_position=128)+transformer_xl",
    "randomized(max_position=2048, per_layer=True, distances=True)+alibi",
]


def sequences(**changes):
    return run({10: 0.91, 20: 0.35}, {20: 0.5}, **changes)


@pytest.mark.parametrize(
    "make",
    [
        sequences,
        lambda **changes: text({128: 2.0, 256: 12.5}, {128: 2.0}, protocol=SLIDING, **changes),
        lambda **changes: vit({28: 0.9, 56: 0.2, "28x56": 0.5}, {56: 0.2}, "canvas", **changes),
        lambda **changes: sequences(model__width=32 * changes["seed"], **changes),
    ],
)
def test_every_name_and_number_stays_whole(make):
    made = [
        make(encoding=spec, seed=seed, learning_rate=learning_rate)
        for spec in SPECS
        for seed in range(3)
        for learning_rate in (0.0003, 0.001)
    ]
    made += [make(encoding=SPECS[1], seed=7, learning_rate=0.0003, status="diverged")]
    made += [extend(one, "yarn(factor=16)") for one in made[:6]]
    table = score(*made)
    lines = printed(table).splitlines()
    assert max(map(len, lines)) <= 80
    for name in [*SPECS, "rope with yarn(factor=16)"]:
        assert any(line.startswith(name) for line in lines)
    numbers = [line for line in lines if re.search(r"\d/\d", line)]
    assert len(numbers) == table["shown"].sum()
    assert len({re.search(r"\d/\d", line).start() for line in numbers}) == 1
    assert all(re.search(r" (\d+\.\d\d|-)( of \d)?$", line) for line in numbers)
    assert set(re.findall(r"learning_rate\S*", "\n".join(lines))) <= {
        "learning_rate=0.0003",
        "learning_rate=0.001",
    }
    assert lines[-3] == ""  # The footnote has two lines.


def test_the_layout():
    made = [run({10: 1.0, 20: value}, seed=seed) for seed, value in enumerate((0.5, 0.55, 0.62))]
    made += [run({10: 0.9, 20: 0.3}, seed=seed, encoding=SPECS[1]) for seed in range(3)]
    assert printed(score(*made)).splitlines()[:9] == [
        "sort",
        "accuracy, chance 0.25",
        "in-distribution: length 10; extrapolation: length 20",
        "                                   in-distribution  extrapolation           best",
        "encoding                    seeds  mean interval    mean interval   solved  of 3",
        "─" * 80,
        "a                           3/3    1.00 1.00-1.00   0.56 0.41-0.71  0.00    0.62",
        "randomized(max_position=128)+transformer_xl",
        "  ........................  3/3    0.90 0.90-0.90   0.30 0.30-0.30  0.00    0.30",
    ]


def test_a_spec_wider_than_the_terminal_wraps_between_its_parts():
    first = "randomized(max_position=2048, per_layer=True, distances=True)"
    lines = printed(score(sequences(encoding=f"{first}+rope(base=1e+06, layers=[0])"))).splitlines()
    assert lines[lines.index(first) + 1].startswith("  +rope(base=1e+06, layers=[0])")


def test_no_markup_is_read_and_no_character_is_lost():
    name = "[bold]x[/nothing]:smile:" + "Q" * 150
    shown = printed(
        score(
            sequences(encoding=name, task="[/t]"),
            run(encoding=name, task="[/t]", seed=1, status="diverged"),
        )
    )
    assert max(map(len, shown.splitlines())) <= 80 and shown.count("Q") == 150
    for part in (name[:24], "[/t]", "1/2", "1 diverged", "of 2", "chance 0.25"):
        assert part in shown


def test_one_long_name_does_not_double_a_long_table():
    made = [sequences(encoding=str(n)) for n in range(14)]
    short, long = (printed(score(*made, sequences(encoding=name))) for name in SPECS[:2])
    assert long.count("\n") == short.count("\n") + 1
