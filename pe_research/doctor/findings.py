"""A check, what it finds, and the report."""

import textwrap
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from pe_research.doctor.privacy import censored
from pe_research.errors import UsageError

_PACKAGE = Path(__file__).parents[1]
_WIDTH = 100
# The remedy for numbers that come out wrong.
DISTRUST = (
    "Do not trust results from this machine yet. Unset XLA_FLAGS and LD_LIBRARY_PATH, and install "
    "the versions in requirements.txt. If it still fails, report it."
)


class Fault(Exception):
    """What a check found wrong. It is shown uncensored, so it quotes no path and no library."""

    def __init__(self, text: str, remedy: str = "") -> None:
        super().__init__(text)
        self.remedy = remedy  # If that of its check does not suit it.


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # Says what it found, or raises.
    remedy: str


class Finding(NamedTuple):
    name: str
    text: str
    status: int = 0  # The exit status that it calls for.

    @property
    def verdict(self) -> str:
        return "FAILED" if self.status else "ok"


def attempt(check: Check, workdir: str | Path | None = None) -> Finding:
    try:
        return Finding(check.name, check.run())
    except Fault as fault:
        return Finding(check.name, f"{fault} {fault.remedy or check.remedy}", 1)
    except UsageError as error:  # It has a remedy of its own.
        return Finding(check.name, censored(str(error), workdir), 2)
    except Exception as error:
        files = [(Path(f.filename), f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        file, line = [each for each in files if each[0].is_relative_to(_PACKAGE)][-1]
        cause = f"{type(error).__name__} at {file.relative_to(_PACKAGE).as_posix()}:{line}"
        said = censored(str(error), workdir).rstrip(".")
        return Finding(check.name, f"{cause}: {said}. {check.remedy}", 1)


def difference(found: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
    """The largest error in an array, as a share of its norm. NaN if a number is not finite."""
    pairs = [
        (np.asarray(a, np.float64), np.asarray(b, np.float64))
        for a, b in zip(found, expected, strict=True)
    ]
    errors, norms = np.array([[np.linalg.norm(a - b), np.linalg.norm(b)] for a, b in pairs]).T
    # A gradient that should cancel, such as that of the keys' bias, is nothing but rounding.
    return float(np.max(errors / np.maximum(norms, 0.01 * norms.max())))


def report(findings: Sequence[Finding]) -> str:
    """In a code fence, so that its columns survive in a bug report."""
    indent = " " * (9 + max(len(finding.name) for finding in findings))
    lines = [
        textwrap.fill(
            finding.text,
            _WIDTH,
            initial_indent=f"{finding.verdict:6} {finding.name}".ljust(len(indent)),
            subsequent_indent=indent,
            break_on_hyphens=False,
        )
        for finding in findings
    ]
    failed = sum(bool(finding.status) for finding in findings)
    summary = f"{failed} of {len(findings)} checks failed." if failed else "Every check passed."
    return "\n".join(["```", f"Report of pe-research doctor. {summary}", *lines, "```"])
