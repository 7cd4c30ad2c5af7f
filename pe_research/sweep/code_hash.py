"""A hash of the code behind a run's task and encoding, so that edits never reuse old results."""

import ast
import functools
import importlib.util
import sys
from collections.abc import Iterable
from typing import Any

from pe_research.core.caching import digest
from pe_research.core.spec import SOURCES, source_file
from pe_research.encodings import parse_encoding
from pe_research.errors import UsageError
from pe_research.runs.run import Run
from pe_research.tasks import parse_task


def code_hashes(run: Run) -> dict[str, str]:
    """A hash for the task and for each part of the encoding, by name."""
    parts = [parse_task(run.settings["task"]), *parse_encoding(run.settings["encoding"]).parts]
    return hashes_of(parts)


def hashes_of(parts: Iterable[Any]) -> dict[str, str]:
    return {part.name: _module_hash(type(part).__module__) for part in parts}


def require_fresh_imports() -> None:
    """In a notebook, an edit on disk is not the code that would run."""
    for name, source in SOURCES.items():
        if not name.startswith("pe_research."):  # A plug-in is read again for each sweep.
            continue
        path = source_file(name)
        if not path.exists() or path.read_bytes() != source:
            raise UsageError(f"{path} has changed since it was imported. Restart Python.")


@functools.cache
def _module_hash(name: str) -> str:
    """Covers the module, and the method and task modules that it imports, however indirectly."""
    trees: dict[str, ast.Module] = {}
    pending = [name]
    while pending:
        module = pending.pop()
        if module in SOURCES and module not in trees:
            trees[module] = ast.parse(SOURCES[module])
            pending += _imports(trees[module], sys.modules[module].__package__)
    return digest(sorted(digest(skeleton(tree)) for tree in trees.values()))


def _imports(tree: ast.Module, package: str | None) -> list[str]:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [source, *(f"{source}.{alias.name}" for alias in node.names)]
    return names


def skeleton(node: Any) -> Any:
    """A syntax tree without comments, docstrings and layout, the same in every Python version."""
    if isinstance(node, list):
        return [skeleton(item) for item in node if not _is_inert(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    # Newer Pythons add fields, which are empty in code that older ones can run.
    fields = {name: skeleton(v) for name, v in ast.iter_fields(node) if v is not None}
    return [type(node).__name__, {name: value for name, value in fields.items() if value}]


def _is_inert(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
