"""Scores, tables and the report, from data frames alone: nothing here needs JAX."""

from typing import TYPE_CHECKING, Any

from pe_research.analysis.agreement import agreement
from pe_research.analysis.differences import differences
from pe_research.analysis.exports import export_table
from pe_research.analysis.means import curve_means
from pe_research.analysis.ranks import ranks
from pe_research.analysis.scores import scores
from pe_research.analysis.terminal import score_table

if TYPE_CHECKING:
    from pe_research.analysis.report.page import render_report

__all__ = [
    "agreement",
    "curve_means",
    "differences",
    "export_table",
    "ranks",
    "render_report",
    "score_table",
    "scores",
]


def __getattr__(name: str) -> Any:
    """Matplotlib is slow to import, and no worker needs it."""
    if name != "render_report":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pe_research.analysis.report.page import render_report

    return render_report
