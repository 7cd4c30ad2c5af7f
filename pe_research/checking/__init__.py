"""Runs the laws that every encoding and every block must obey, inside the real models."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pe_research.checking.field_subject import FieldSubject
from pe_research.checking.grid_subject import GridSubject
from pe_research.checking.laws import BLOCK_LAWS, LAWS, Inapplicable, own_frame
from pe_research.checking.subject import Subject
from pe_research.core.composition import Composed
from pe_research.encodings import parse_encoding
from pe_research.errors import UsageError
from pe_research.models.blocks import parse_block
from pe_research.models.settings import kinds_for


@dataclasses.dataclass(frozen=True)
class Finding:
    law: str
    model: str
    problem: str  # What failed and where. Empty if the law holds.


def subject_for(encoding: Composed, kind: str, **model: Any) -> Subject:
    return {"vit": GridSubject, "field": FieldSubject}.get(kind, Subject)(encoding, kind, **model)


def run_laws(encoding: Composed, block: str | None = None) -> Iterator[Finding]:
    """A finding for each law that applies, in each model that accepts the encoding."""
    kinds = [kind for kind in sorted(kinds_for(encoding)) if kind != "field" or not block]
    model = {"block": block} if block else {}
    return _findings(_subjects([(encoding, kind, model) for kind in kinds or ["decoder"]]), LAWS)


def run_block_laws(block: str) -> Iterator[Finding]:
    """With rotations, under which a key's bias has an effect, and with dropout and shared keys."""
    model: dict[str, Any] = {"block": block, "dropout": 0.1, "head_width": 12}
    if parse_block(block).delta_layers == "all":
        cases = [("sinusoidal", "decoder", model)]
    else:
        kinds = {"decoder": "rope", "encoder": "rope", "vit": "rope_axial"}
        cases = [(spec, kind, model | {"kv_heads": 2}) for kind, spec in kinds.items()]
    return _findings(_subjects([(parse_encoding(e), *rest) for e, *rest in cases]), BLOCK_LAWS)


def _subjects(cases: list[Any]) -> list[Subject]:
    """Those that are not refused."""
    subjects, refusals = [], []
    for encoding, kind, model in cases:
        try:
            subjects.append(subject_for(encoding, kind, **model))
        except UsageError as error:
            refusals.append(error)
    if not subjects:
        raise refusals[0]
    return subjects


def _findings(
    subjects: list[Subject], laws: Mapping[str, Callable[[Subject], str | None]]
) -> Iterator[Finding]:
    # A thread for each model, so that one traces while the other compiles.
    threads = [ThreadPoolExecutor(1, thread_name_prefix="pe-research") for _ in subjects]
    try:
        futures = [
            thread.submit(finding_of, law, subject.kind, functools.partial(laws[law], subject))
            for subject, thread in zip(subjects, threads, strict=True)
            for law in subject.laws or laws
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
