"""Extensions in the scores, the table and the report, on frames whose answers are planted."""

import itertools

import numpy as np
from language_frames import extend, text
from run_frames import draw, heat, lines, on_grid, page_of, printed, run, score, vit

from pe_research.analysis.wording import FOR_EXTENSIONS


def test_an_extension_is_never_pooled_and_seeds_without_it_are_counted():
    table = score(
        *(run({20: 0.2}, seed=seed) for seed in range(3)),
        *(extend(run({20: value}, seed=seed), "e") for seed, value in [(0, 0.5), (1, 1.0)]),
        extend(run({20: 0.1}), "f"),
        run(seed=3, status="diverged"),
        run(seed=4, status="failed"),
        run({20: 0.0}, encoding="b"),
    )
    columns = ["encoding", "extension", "scored", "diverged", "unfinished", "without_extension"]
    assert table[columns].to_numpy().tolist() == [
        ["a", "e", 2, 1, 1, 1],
        ["a", "", 3, 1, 1, 0],
        ["a", "f", 1, 1, 1, 2],
        ["b", "", 1, 0, 0, 0],
    ]
    np.testing.assert_allclose(table["extrapolation_mean"], [1.75 / 3, 0.85 / 4, 0.35 / 2, 0.0])
    words = " ".join(printed(table).split())
    assert "a with e 1 diverged 1 failed or unfinished 1 without this extension" in words
    assert "2/5" in words


def test_an_extension_is_shown_at_the_rate_chosen_for_the_model_as_trained():
    made = (
        run({20: 0.3}, {20: 0.3}),
        run({20: 0.4}, {20: 0.4}, learning_rate=0.01),
        extend(run({20: 0.9}, {20: 0.9}), "e"),
        extend(run({20: 0.6}, {20: 0.6}, learning_rate=0.01), "e"),
        extend(run({20: 1.0}, {20: 1.0}), "f"),
    )
    shown = score(*made).query("shown")
    assert shown[["extension", "learning_rate", "scored"]].to_numpy().tolist() == [
        ["e", 0.01, 1],
        ["", 0.01, 1],
        ["f", 0.01, 0],
    ]
    assert FOR_EXTENSIONS in page_of(*made)


def test_extensions_have_curves_on_images_and_maps_on_grids():
    _, figures = draw(
        vit({28: 0.9, 56: 0.2}, early={56: 0.1}),
        extend(vit({28: 0.8, 56: 0.7}), "e"),
        on_grid(run({20: 0.2}), {(0.5, 20): 0.25}),
        extend(on_grid(run({20: 0.6}), {(0.5, 20): 0.75}), "e"),
        logged=True,
    )
    assert lines(figures["pictures-resize"].axes[0]) == [[0.8, 0.7], [0.9, 0.2]]
    assert lines(figures["pictures-resize-training"].axes[0]) == [[1.0]]
    assert lines(figures["pictures-resize-progress"].axes[0]) == [[0.1, 0.2]]
    maps = {a.get_title("left").split("\n")[0]: heat(a) for a in figures["sort-density"].axes[:2]}
    assert maps == {"a with e": [[0.75]], "a": [[0.25]]}


def test_six_encodings_and_eight_extensions_can_be_told_apart_on_one_set_of_axes():
    made = [text({128: 2.0, 512: 2.0 + n}, encoding=name) for n, name in enumerate("abcdef")]
    made += [text({128: 2.0, 512: 2.5}, encoding="e", extension=f"x{n}") for n in range(8)]
    figure = draw(*made)[1]["bible"]
    (axes,), (legend,) = figure.axes, figure.legends
    by_name = {name.get_text(): line for name, line in zip(legend.texts, axes.lines, strict=False)}
    extended = [by_name[f"e with x{n}"] for n in range(8)]
    assert {line.get_color() for line in extended} == {by_name["e"].get_color()}
    assert len({by_name[name].get_color() for name in "abcdef"}) == 6
    assert len({line.get_marker() for line in extended}) == 8
    assert {line.get_markerfacecolor() for line in extended} == {"white"}
    names = [name for name in axes.texts if name.get_text() in by_name]
    heights = sorted(name.get_position()[1] for name in names)
    assert len(names) == 14 and heights[0] >= 0 and heights[-1] <= 1
    assert all(above - below > 0.03 for below, above in itertools.pairwise(heights))


def test_lines_that_end_together_may_have_the_same_shortened_name():
    encoding = "randomized(max_position=128)+rope"
    made = [extend(run({20: 1.0}, encoding=encoding), f"yarn(factor={n})") for n in (2, 4)]
    (axes,) = draw(*made)[1]["sort"].axes
    assert [name.get_text() for name in axes.texts].count(f"{encoding[:31]}…") == 2


def test_a_split_figure_keeps_an_extension_with_its_encoding():
    made = [run({20: n / 100}, encoding=str(n)) for n in range(13)]
    figure = draw(*made, extend(run({20: 0.9}, encoding="0"), "e"))[1]["sort"]
    first, _ = (
        {name.get_text(): key.get_color() for name, key in zip(x.texts, x.get_lines(), strict=True)}
        for x in figure.legends
    )
    assert first["0 with e"] == first["0"] and len(set(first.values())) == 7


def test_fine_tuned_seeds_are_pooled_only_if_their_parents_are_alike():
    planted = {None: 0.1, "a #1": 0.5, "a #2": 0.8}
    table = score(*(
        run({20: value + seed / 10}, seed=seed, train__parent=kin, parent_id=kin and f"{kin}{seed}")
        for kin, value in planted.items()
        for seed in (0, 1)
    ))  # fmt: skip
    assert list(table["variant"]) == [f"train.parent={kin}" for kin in ("a #2", "a #1", "unset")]
    np.testing.assert_allclose(table["extrapolation_mean"], [0.85, 0.55, 0.15])
