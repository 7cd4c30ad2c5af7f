"""A card as a page, a figure, LaTeX and CSV."""

import io
import textwrap
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from pe_research.analysis.exports import export_table
from pe_research.analysis.fonts import make_legible, quiet_about_glyphs
from pe_research.analysis.paper.figure import STYLE, WIDTHS, PaperFigure, add_legend
from pe_research.analysis.report.inline import inline_svg
from pe_research.analysis.report.styles import COLOURS
from pe_research.bench import card_text, scoring
from pe_research.bench.card import REFERENCE, Card

_OTHERS = "other baselines"
_DESCRIPTION = "For each ability, the score against the multiple of the training length."


def card_files(card: Card) -> dict[str, bytes]:
    drawn, saved = figure(card), {"pdf": io.BytesIO(), "svg": io.BytesIO()}
    for format, file in saved.items():
        drawn.savefig(file, format=format)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    methods = {**card.baselines, card.spec: card.curves}
    page = environment.get_template("card.html.jinja").render(
        card=card,
        figure=inline_svg(saved["svg"].getvalue(), "card", _DESCRIPTION),
        tables=card_text.tables(card),
        leaderboard=card_text.leaderboard_table(methods, card.abilities),
        legend=card_text.legend(card),
        warnings=card_text.warnings(card),
    )
    return {
        "card.html": page.encode(),
        "card.pdf": saved["pdf"].getvalue(),
        "card.tex": card_text.latex(card).encode(),
        "curves.csv": export_table(scoring.with_scores(card.curves), "csv").encode(),
    }


@matplotlib.rc_context(STYLE)
@quiet_about_glyphs()
def figure(card: Card) -> PaperFigure:
    """The best baseline and the reference have colours, and the others are grey."""
    best = card.boards[scoring.OVERALL].index.drop(card.spec, errors="ignore")[:1]
    named = [spec for spec in dict.fromkeys([*best, REFERENCE]) if spec in card.baselines]
    styles: dict[str, dict[str, Any]] = {
        card.spec: {"color": COLOURS[1], "linewidth": 2, "marker": "o", "markersize": 3}
    }
    for spec, colour, dash in zip(named, (COLOURS[0], "black"), ("--", ":"), strict=False):
        styles[spec] = {"color": colour, "linewidth": 1.2, "linestyle": dash}
    if len(named) < len(card.baselines):
        styles[_OTHERS] = {"color": "0.8", "linewidth": 0.5}
    drawn = PaperFigure(figsize=(WIDTHS["page"], 1.7), dpi=300, layout="constrained")
    panels = drawn.subplots(1, len(card.abilities), sharey=True, squeeze=False)[0]
    for axes, ability in zip(panels, card.abilities, strict=True):
        _panel(axes, card, ability, styles)
    panels[0].set_ylabel("Score")
    highest = max(max(line.get_ydata()) for axes in panels for line in axes.lines)
    panels[0].set_ylim(-0.02, max(1, highest) + 0.02)
    panels[len(panels) // 2].set_xlabel("Multiple of the training length")
    add_legend(drawn, styles)
    make_legible(drawn)
    return drawn


def _panel(axes: Axes, card: Card, ability: str, styles: dict[str, dict[str, Any]]) -> None:
    for spec, curves in {**card.baselines, card.spec: card.curves}.items():
        if ability in set(curves["ability"]):
            line = scoring.intervals(scoring.by_seed(curves).loc[ability])
            style = styles.get(spec) or styles[_OTHERS]
            axes.plot(line.index, line["score"], zorder=2 + style["linewidth"], **style)
            if spec == card.spec:
                band: Any = {"color": style["color"], "alpha": 0.2, "linewidth": 0, "zorder": 3}
                axes.fill_between(line.index, line["low"], line["high"], **band)
    multiples = sorted(set(card.curves["multiple"]))
    axes.set_xscale("log")
    axes.set_xticks(multiples, [f"{multiple:g}" for multiple in multiples])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    title = card_text.heading(ability) + " (cannot run)" * (ability in card.refusals)
    axes.set_title(textwrap.fill(title, 20))
