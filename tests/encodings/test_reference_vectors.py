"""The shipped code against values computed by each method's original code.

PE_RESEARCH_VECTORS names another folder of such files.
"""

import importlib
import json
import os
import pkgutil
from pathlib import Path

import checkers
import jax.numpy as jnp
import numpy as np
import pytest
from checkers import CHECKERS

from pe_research.encodings import known_encodings

SHIPPED = Path(__file__).parents[1] / "vectors"
FOLDER = Path(os.environ.get("PE_RESEARCH_VECTORS") or SHIPPED)
FILES = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
for module in pkgutil.iter_modules(checkers.__path__, "checkers."):
    importlib.import_module(module.name)


@pytest.mark.parametrize("name", FILES)
def test_matches_the_original_code(name):
    file = FILES[name]
    if FOLDER != SHIPPED and file["method"] not in {*CHECKERS, *known_encodings()}:
        pytest.skip(f"{file['method']} is not implemented")
    assert file["source"] and file["cases"]
    for number, case in enumerate(file["cases"]):
        given = case.get("params", {}) | case["inputs"]
        arrays = {
            k: v if isinstance(v, str) or k == "segments" else jnp.array(v)
            for k, v in given.items()
        }
        results = CHECKERS[file["method"]](case["settings"], arrays)
        for output, values in case["outputs"].items():
            if isinstance(values, str):
                assert results[output] == values
                continue
            # A result with a free sign or phase is a function, which takes it from the reference.
            found = (
                results[output](case["outputs"]) if callable(results[output]) else results[output]
            )
            np.testing.assert_allclose(
                np.asarray(found, float),
                np.array(values, float),  # A masked entry is null, and so NaN.
                rtol=file["tolerance"],
                atol=file["tolerance"],
                strict=True,
                err_msg=f"case {number}, {case['settings']}: {output}",
            )


def test_there_are_files_to_check():
    assert FILES, f"no .json file in {FOLDER}"


def test_every_checker_has_a_shipped_file():
    assert CHECKERS.keys() == {path.stem for path in SHIPPED.glob("*.json")}
