"""The README's first command, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_the_quickstart_from_an_installed_wheel(tmp_path):
    """The wheel goes in a folder of its own, ahead of the checkout, and needs no network."""
    python = [sys.executable, "-m"]
    subprocess.run(
        [*python, "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    install = ["uv", "pip", "install", "--offline", "--no-deps", "--python", sys.executable]
    subprocess.run([*python, *install, "--target", site, wheel], check=True)
    # As users run it: with the compiler's optimizations on.
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "XLA_FLAGS": ""}}
    where = "import pe_research; print(pe_research.__file__)"
    assert str(site) in subprocess.check_output([sys.executable, "-c", where], text=True, **options)
    subprocess.run(
        [site / "bin/pe-research", "sweep", "--config", "quickstart", "--workdir", "out"],
        check=True,
        **options,
    )

    curves = pd.read_csv(tmp_path / "out/curves.csv").query("metric == 'accuracy'")
    accuracy = curves.groupby(["x", "encoding"]).value.mean()
    assert accuracy[10].min() > 0.85
    for plain in ("sinusoidal", "rope"):
        assert accuracy[40, f"randomized(max_position=128)+{plain}"] - accuracy[40, plain] > 0.4
