"""The report's colours, heat map and paired differences, without a browser."""

import itertools
import re

import numpy as np
import pytest
from coloraide import Color
from language_frames import text
from run_frames import draw, page_of, run

from pe_research.analysis.report import overview
from pe_research.analysis.report.styles import COLOURS


def heat_map(page, title):
    """The words in each row's cells, and the cells' markup."""
    table = page.partition(f"<caption>{title}")[2].partition("</table>")[0]
    rows = [re.findall(r"<t[hd]\b.*?</t[hd]>", row) for row in table.split("<tr data-line")[1:]]
    return [[" ".join(re.sub("<.*?>", " ", c).split()) for c in row] for row in rows], rows


@pytest.mark.parametrize("model", ["brettel", "machado"])
@pytest.mark.parametrize("vision", [None, "protan", "deutan", "tritan"])
def test_colours_stay_apart_for_colour_blind_readers(vision, model):
    """In CIEDE2000, where about 2 can just be seen. Brettel et al. 1997; Machado et al. 2009."""
    seen = [Color(colour) for colour in [*COLOURS, "white"]]
    if vision:
        seen = [colour.filter(vision, method=model).clip("srgb") for colour in seen]
    nearest = min(a.delta_e(b, method="2000") for a, b in itertools.combinations(seen, 2))
    assert len(COLOURS) >= 11 and nearest > (13 if vision else 20)


def test_an_encoding_looks_the_same_in_split_figures_and_like_no_other():
    order = np.random.default_rng(0).permutation(15)
    made = [run({20: n / 20}, encoding=str(n)) for n in range(15)]
    made += [run({20: order[n] / 20}, encoding=str(n), task="z") for n in range(15)]
    page, figures = draw(*made)
    looks = {}
    for legend in (legend for figure in figures.values() for legend in figure.legends):
        assert len({line.get_color() for line in legend.get_lines()}) == len(legend.texts)
        for name, line in zip(legend.texts, legend.get_lines(), strict=True):
            look = line.get_color(), line.get_marker(), repr(line._unscaled_dash_pattern)
            assert looks.setdefault(name.get_text(), look) == look
            assert f'background:{look[0]}"></i>{name.get_text()}<' in page
    assert len({look[1:] for look in looks.values()}) == 15


def test_the_heat_map_shows_the_chosen_rate_and_counts_what_is_missing():
    page = page_of(
        run({20: 0.5}, {20: 0.9}),
        run(seed=1, status="diverged"),
        run(seed=2, status="running"),
        run({20: 0.99}, {20: 0.1}, learning_rate=0.01),
        run(seed=1, learning_rate=0.01, status="diverged"),
        run({20: 0.95}, encoding="b"),
        run(task="z", status="diverged"),
        run({20: 0.3}, task="z", encoding="b"),
    )
    assert heat_map(page, "Extrapolation")[0] == [
        ["b", "1.0", "0.95", "0.30", "2"],
        ["a", "2.0", "0.38 1d 1u", "- 1d", "6 3d 1u"],
    ]
    best, _ = heat_map(page, "Best of n runs, chosen on the test set")
    assert [row[1] for row in best] == ["0.95", "0.99 1d 1u"]
    assert [row[1] for row in heat_map(page, "Share")[0]] == ["1.00", "0.00 1d 1u"]


def test_runs_with_other_settings_have_their_own_column():
    page = page_of(run({20: 0.2}), run({20: 0.8}, model__width=64))
    assert heat_map(page, "Extrapolation")[0] == [["a", "0.20", "0.80", "2"]]
    assert "<small>model.width=64</small></span>" in page and 'id="Differences"' not in page


def test_shades_run_from_the_baseline_to_the_best():
    made = [run({20: 0.5}, chance=0.5), run({20: 1.0}, encoding="b", chance=0.5)]
    made += [text({128: 1.0, 512: 9.0}), text({128: 1.0, 512: 2.0}, encoding="b")]
    _, rows = heat_map(page_of(*made), "Extrapolation")
    shades = [re.findall(r"background:(#\w+)", "".join(row[1:])) for row in rows]
    assert shades == [["#08306b"] * 2, ["#f7fbff"] * 2]


def test_figures_can_be_read_on_every_shade():
    for shade in np.linspace(0, 1, 256):
        colour, ink = overview._colours(shade)
        assert Color(colour).contrast(ink) >= 4.5  # WCAG's level AA.


def test_the_best_two_are_compared_without_a_script():
    planted = {"a": (0.1, 0.1), "b": (0.5, 0.7), "c": (0.79, 1.0)}
    made = [
        run({20: v[seed]}, encoding=e, seed=seed) for e, v in planted.items() for seed in (0, 1)
    ]
    page = page_of(*made)
    assert "c &minus; b" in page and '"clear">0.295 [0.231, 0.359]' in page
