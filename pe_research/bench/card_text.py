"""A card's tables and notes in words, which the terminal, the page and LaTeX share."""

from collections.abc import Mapping

import pandas as pd
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pe_research.analysis.exports import export_table
from pe_research.analysis.wording import counted
from pe_research.bench import scoring
from pe_research.bench.card import REFERENCE, Card

_CANNOT = "cannot run"


def heading(ability: str) -> str:
    """One that goes by its task's spec stays as typed, since a path's case matters."""
    is_words = ability.replace(" ", "").isalpha() and ability.islower()
    return ability.capitalize() if is_words else ability


def score_text(row: pd.Series, mean: str = "score", high: str = "high") -> str:
    return f"{row[mean]:z.2f} ± {row[high] - row[mean]:.2f}"


def rank_text(row: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{row[end]:.0f}" for end in ("first", "last")))


def tables(card: Card) -> dict[str, pd.DataFrame]:
    """By title."""
    cost = {name.capitalize(): [f"{ratio:.2f}"] for name, ratio in card.cost.items()}
    return {
        "Score by multiple of the training length": _scores(card),
        "Beyond the training length": _standings(card),
        f"Cost of a training step, as multiples of {REFERENCE}": pd.DataFrame(cost),
    }


def _scores(card: Card) -> pd.DataFrame:
    rows = {ability: {"Ability": heading(ability)} for ability in card.abilities}
    for ability, rate in scoring.chosen_rates(card.curves).items():
        rows[ability]["Rate"] = f"{rate:g}"
    for (ability, multiple), row in card.scores.iterrows():
        rows[ability][f"{multiple:g}x"] = score_text(row)
    return pd.DataFrame(rows.values()).fillna({"Rate": "-"}).fillna(_CANNOT)


def _standings(card: Card) -> pd.DataFrame:
    names = [*card.abilities, scoring.OVERALL]
    rows = {name: {"Ability": heading(name), "Score": _CANNOT} for name in names}
    for name, row in card.standings.iterrows():
        rows[name]["Score"] = score_text(row)
        if row["methods"] > 1:
            rows[name]["Rank"] = f"{rank_text(row)} of {row['methods']:.0f}"
            rows[name]["Best baseline"] = row["baseline"]
            rows[name]["Lead over it"] = score_text(row, "gap", "gap_high")
    return pd.DataFrame(rows.values()).fillna("-")


def leaderboard_table(methods: Mapping[str, pd.DataFrame], abilities: list[str]) -> pd.DataFrame:
    """A method that cannot run every task has no overall score, and comes last."""
    boards = scoring.boards(methods, abilities)
    ranked, rows = scoring.standings(boards[scoring.OVERALL]), []
    for spec in dict.fromkeys([*ranked.index, *methods]):
        row = {"Rank": "-", "Method": spec, "Overall": "-"}
        if spec in ranked.index:
            row |= {"Rank": rank_text(ranked.loc[spec]), "Overall": score_text(ranked.loc[spec])}
        marks = dict.fromkeys(scoring.unmastered(methods[spec]), " †")
        for name in abilities:
            has_run = spec in boards[name].index
            score = f"{boards[name].loc[spec].mean():.2f}" if has_run else _CANNOT
            row[heading(name)] = score + marks.get(name, "")
        rows.append(row)
    return pd.DataFrame(rows)


def warnings(card: Card) -> list[str]:
    found = [f"It cannot run the task for {name}. {why}" for name, why in card.refusals.items()]
    tested = card.curves[card.curves["split"] == "test"]
    if lost := tested.loc[tested["value"].isna(), "run_id"].nunique():
        found.append(f"Scores that are not finite count as 0, in {counted(lost, 'run')}.")
    for why in dict.fromkeys(card.stale.values()):
        specs = [spec for spec in card.stale if card.stale[spec] == why]
        found.append(f"Left out as stale, since {why}: {'; '.join(specs)}.")
    if not card.baselines:
        found.append(f"No baseline of {card.suite} is at hand, so there is no rank.")
    return found


def legend(card: Card) -> str:
    seeds = scoring.by_seed(card.curves).shape[1]
    return (
        "A score is 0 for a guess and 1 with no mistake. On text it is the bits a byte saved over "
        f"a bigram model. Intervals are 95% over {seeds} seeds. A rank runs past the methods "
        "that those seeds cannot tell from this one."
    )


def for_terminal(card: Card) -> RenderableType:
    parts: list[RenderableType] = [Text(f"{card.spec} on {card.suite}", "bold")]
    for title, frame in tables(card).items():
        table = Table(*frame.columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
        for column in table.columns:
            column.overflow, column.no_wrap = "fold", column.header != "Best baseline"
        for row in frame.itertuples(index=False):
            table.add_row(*map(Text, row))
        parts += [Text(), Text(title, "bold"), table]
    return Group(*parts, Text(), Text(legend(card), "dim"), *map(Text, warnings(card)))


def latex(card: Card) -> str:
    notes = [f"{card.spec} on {card.suite}.", legend(card), *warnings(card)]
    parts = ["".join(f"% {' '.join(note.split())}\n" for note in notes)]
    parts += [f"% {title}\n{export_table(t, 'latex')}" for title, t in tables(card).items()]
    return "\n".join(parts)
