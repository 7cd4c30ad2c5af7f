"""Keeps a workdir's extended scores true: one name for each extension, and none from old code."""

import contextlib
from collections.abc import Iterable
from typing import Any

from pe_research.core.caching import digest
from pe_research.errors import UsageError
from pe_research.runs.extensions import canonical, distinct, parse_extension
from pe_research.sweep.code_hash import hashes_of
from pe_research.workdir.folder import Folder
from pe_research.workdir.store import Unit, decode, encode, visit

SUFFIX = "-extended"  # Of a score file's name, so that the others need not be read to find it.
_SPELLINGS = "extensions.json"


def spellings(workdir: Folder) -> dict[str, str]:
    """How each extension was first written, by its canonical spec."""
    return decode(workdir.read(_SPELLINGS)) or {}


def record_spellings(workdir: Folder, texts: Iterable[str]) -> None:
    if asked := distinct(texts):
        workdir.update(_SPELLINGS, encode(asked | spellings(workdir), indent=2))


def extension_code(text: str) -> dict[str, str]:
    return hashes_of(parse_extension(text))


def _extended_scores(unit: Unit) -> dict[str, Any]:
    """The contents of each score file that was made with an extension, by name."""
    files = (unit.folder / "scores").children()
    names = [f"scores/{f.removesuffix('.json')}" for f in files if f.endswith(f"{SUFFIX}.json")]
    return {name: record for name in names if (record := unit.read(name))}


def stored_fits(unit: Unit, text: str, random_positions: bool) -> dict[str, Any]:
    """What the present code of an extension was fitted to for the unit's scores, by part."""
    same = {"canonical": canonical(text), "code": extension_code(text)}
    wanted = (same | {"random_positions": random_positions}).items()
    return next((r["fitted"] for r in _extended_scores(unit).values() if wanted <= r.items()), {})


def retire_stale(units: list[Unit]) -> list[str]:
    """Moves to `retired/` the scores of extensions that have been edited. Returns their names."""
    if not units or not (known := spellings(units[0].workdir)):
        return []
    now = {}
    for spec in known:
        with contextlib.suppress(UsageError):  # Its plug-in is not in use, so nothing is known.
            now[spec] = extension_code(spec)

    def is_stale(record: dict[str, Any]) -> bool:
        return now.get(record["canonical"], record["code"]) != record["code"]

    names = set()
    for unit, records in visit(_extended_scores, units):
        if stale := {name: record for name, record in records.items() if is_stale(record)}:
            _retire(unit, stale)
            names |= {record["extension"] for record in stale.values()}
    return sorted(names)


def _retire(unit: Unit, stale: dict[str, Any]) -> None:
    if done := unit.read("done"):  # First, so that the other scores always count as whole.
        specs = {record["canonical"] for record in stale.values()}
        met = done["eval"] | {"extensions": _other_than(specs, done["eval"].get("extensions", ()))}
        sizes = {n: size for n, size in done["sizes"].items() if n[: -len(".json")] not in stale}
        unit.write("done", done | {"eval": met, "sizes": sizes})
    for name, record in stale.items():
        archive = unit.workdir / f"retired/{unit.id}-{digest(record['code'])}"
        archive.write(f"{name}.json", encode(record))
        unit.remove(name)


def _other_than(specs: set[str], texts: Iterable[str]) -> list[str]:
    kept = list(texts)
    for text in texts:
        with contextlib.suppress(UsageError):
            if canonical(text) in specs:
                kept.remove(text)
    return kept
