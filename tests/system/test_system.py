"""Slow tests of real processes and installs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from tiny import TINY, run_command

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SWEEP = ["sweep", "--config", "config.json", "--workers", "2", "--workdir"]


def test_editing_a_helper_of_a_method_is_noticed_but_a_comment_is_not(tmp_path):
    shutil.copytree(ROOT / "pe_research", tmp_path / "pe_research")
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"encoding": "transformer_xl"}))
    helper = tmp_path / "pe_research/encodings/sequence/sinusoidal.py"
    for addition, exit_status in [("", 0), ("# A comment.\n", 0), ("SCALE = 2\n", 2)]:
        helper.write_text(helper.read_text() + addition)
        result = run_command(*SWEEP, "out", cwd=tmp_path)
        assert result.returncode == exit_status, result.stderr
    assert "transformer_xl has changed" in result.stderr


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
