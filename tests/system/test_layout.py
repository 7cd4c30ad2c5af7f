"""The rules that keep the package easy to follow."""

import ast
import re
from pathlib import Path

import pytest

from pe_research.encodings import known_encodings

ROOT = Path(__file__).parents[2]
LAYERS = [
    "errors",
    "kinds",
    "core",
    "encodings",
    "models",
    "tasks",
    "training",
    "checking",
    "analysis",
    "runs",
    "workdir",
    "identity",
    "workers",
    "mirror",
    "inspection",
    "sweep",
    "cli",
]
BLIND_TO = {"models": {"encodings"}, "tasks": {"encodings", "models"}, "training": {"encodings"}}


def nodes(layer):
    paths = [*ROOT.glob(f"pe_research/{layer}/**/*.py"), *ROOT.glob(f"pe_research/{layer}.py")]
    assert paths
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imports(layer):
    for node in nodes(layer):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_only_from_those_above_it(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - BLIND_TO.get(layer, set())
    assert {parts[1] for parts in imports(layer) if parts[0] == "pe_research"} <= allowed
    assert any(parts[0] == "flax" for parts in imports(layer)) == (layer == "models")


@pytest.mark.parametrize("layer", ["models", "tasks", "training", "analysis"])
def test_no_encoding_is_named(layer):
    constants = {node.value for node in nodes(layer) if isinstance(node, ast.Constant)}
    common_words = {"none", "linear"}  # The second also names a schedule.
    assert not constants & (known_encodings().keys() - common_words)


def test_requirements_are_pinned_and_hold_no_url():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = [line for line in lines if not line.startswith("#")]
    assert pins and all(re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]*)?", line) for line in pins)
