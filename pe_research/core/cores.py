"""The cores that this process may take."""

import os

from pe_research.errors import UsageError

CORES = "PE_RESEARCH_CORES"


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count() -> int:
    return min([len(usable_cores()), *cap(CORES, "cores")])


def cap(variable: str, unit: str) -> list[int]:
    """The limit that an environment variable sets, if it does."""
    if not (text := os.environ.get(variable)):
        return []
    if not text.isdecimal() or not int(text):
        raise UsageError(f"{variable} is {text!r}. Set it to a whole number of {unit} above 0.")
    return [int(text)]
