"""Runs the laws that every encoding must obey, inside the real models."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from pe_research.checking.field_subject import FieldSubject
from pe_research.checking.grid_subject import GridSubject
from pe_research.checking.laws import LAWS, Inapplicable, own_frame
from pe_research.checking.subject import Subject
from pe_research.core.composition import Composed
from pe_research.errors import UsageError
from pe_research.models.settings import kinds_for


@dataclasses.dataclass(frozen=True)
class Finding:
    law: str
    model: str
    problem: str  # What failed and where. Empty if the law holds.


def subject_for(encoding: Composed, kind: str) -> Subject:
    return {"vit": GridSubject, "field": FieldSubject}.get(kind, Subject)(encoding, kind)


def run_laws(encoding: Composed) -> Iterator[Finding]:
    """A finding for each law that applies, in each model that accepts the encoding."""
    subjects, refusals = [], []
    for kind in sorted(kinds_for(encoding)) or ["decoder"]:
        try:
            subjects.append(subject_for(encoding, kind))
        except UsageError as error:
            refusals.append(error)
    if not subjects:
        raise refusals[0]
    return _findings(subjects)


def _findings(subjects: list[Subject]) -> Iterator[Finding]:
    # A thread for each model, so that one traces while the other compiles.
    threads = [ThreadPoolExecutor(1, thread_name_prefix="pe-research") for _ in subjects]
    try:
        futures = [
            thread.submit(finding_of, law, subject.kind, functools.partial(LAWS[law], subject))
            for subject, thread in zip(subjects, threads, strict=True)
            for law in subject.laws or LAWS
        ]
        yield from filter(None, (future.result() for future in futures))
    finally:
        for thread in threads:
            thread.shutdown(wait=False, cancel_futures=True)


def finding_of(law: str, kind: str, test: Callable[[], str | None]) -> Finding | None:
    """`test` returns the problem, if there is one. None if the law does not apply."""
    try:
        return Finding(law, kind, test() or "")
    except Inapplicable:
        return None
    except Exception as error:
        frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        summary = str(error).partition("\n")[0]
        problem = f"It raised {type(error).__name__}{own_frame(frames[::-1])}: {summary}"
        return Finding(law, kind, problem)
