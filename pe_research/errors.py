"""The errors that a caller may want to catch."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy; commands exit with status 2."""


class CodeChanged(UsageError):
    """The present code behaves otherwise than that which trained a run."""


class StorageError(OSError):
    """A bucket cannot be reached, or stays busy. Commands exit with 69, and may be run again."""

    status = 69  # EX_UNAVAILABLE of sysexits.h.


class Stopped(KeyboardInterrupt):
    """A signal ended a sweep, which saved its work. Commands exit with 128 plus its number."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    choices = sorted(known)
    if not choices:
        return UsageError(f"Unknown {kind} {name!r}: there are none, so remove it.")
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def crashed(kind: str, path: Path, error: BaseException) -> UsageError:
    """The error for a user's Python file that raised `error`, with the line that did."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
    where = f"{path}{lines[-1] if lines else ''}"
    return UsageError(f"Fix the {kind} {where}: {type(error).__name__}: {error}")
