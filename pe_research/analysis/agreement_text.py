"""What `report --against` prints."""

from typing import Any

import pandas as pd

from pe_research.analysis.agreement import NOT_COMPARED, is_confirmed
from pe_research.analysis.luck import AGREES, DIFFERS, UNCLEAR
from pe_research.analysis.wording import extended, joined, number

_MOST_LISTED = 10


def agreement_text(table: pd.DataFrame) -> str:
    """For the rows of `agreement`. The last line is the verdict."""
    lines = []
    is_plain = (table["verdict"] == AGREES) & (table["note"] == "") & (table["diverged"] == 0)
    for verdict in (NOT_COMPARED, AGREES, UNCLEAR, DIFFERS):
        rows = table[(table["verdict"] == verdict) & ~is_plain].to_dict("records")
        lines += [_line(row) for row in rows[:_MOST_LISTED]]
        if len(rows) > _MOST_LISTED:
            lines.append(f"{verdict}: {len(rows) - _MOST_LISTED:,} more")
    counts = table["verdict"].value_counts()
    compared = table[table["verdict"] != NOT_COMPARED]
    if compared.empty:
        return "\n".join(lines)
    points = table["points"].sum()
    lines.append(
        f"Compared {len(compared):,} of {len(table):,} recorded configurations, at {points:,} of "
        f"{points + table['points_left_out'].sum():,} points."
    )
    if DIFFERS in counts:
        lines.append(
            "Where only some seeds solve a task, a few can differ by luck: more seeds would tell.\n"
            f"The rerun DIFFERS from the record in {counts[DIFFERS]:,} of them."
        )
    elif UNCLEAR in counts:
        lines.append(f"The rerun is not confirmed in {counts[UNCLEAR]:,} of them. Run more seeds.")
    elif not is_confirmed(table):
        lines.append("The rerun is not confirmed: some of what was run here could not be compared.")
    else:
        if (is_wide := (compared["allowed"] > 0.5) & (compared["recorded"] <= 1)).any():
            lines.append(f"In {is_wide.sum():,}, seeds are too few to rule out even a large gap.")
        lines.append("There, the rerun agrees with the record within the spread of seeds.")
    return "\n".join(lines)


def _line(row: dict[Any, Any]) -> str:
    name = extended(row["encoding"], row["extension"])
    what = joined(name, f"learning_rate={row['learning_rate']:g}", row["settings"], row["protocol"])
    gap = ""
    if row["verdict"] != AGREES and pd.notna(row["allowed"]):
        where = f"averaged over {row['axis']}"
        if pd.notna(row["x"]):
            where = f"at {row['axis']} {row['x']:g}"
            where += f", {row['axis2']} {row['x2']}" if row["axis2"] else ""
        gap = (
            f"{row['split']} {row['metric']} {where}, step {row['step']}, is "
            f"{number(row['rerun'])} against {number(row['recorded'])} recorded (seeds: "
            f"{row['rerun_seeds']} and {row['recorded_seeds']}; allowed: {number(row['allowed'])})"
        )
    diverged = f"{row['diverged']} diverged" if row["diverged"] and row["points"] else ""
    return f"{row['verdict']}: {row['task']} / {what}: {joined(gap, row['note'], diverged)}"
