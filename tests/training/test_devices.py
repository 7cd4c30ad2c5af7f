"""Several devices give the results of one. Each case runs in a process of its own."""

import json
import os

import pandas as pd
import pytest
from tiny import TINY, VIT, run_command

from pe_research.sweep import run_sweep


@pytest.mark.parametrize(
    ("base", "runs", "population"),
    [
        (TINY, 2, 2),
        pytest.param(VIT, 2, 2, marks=pytest.mark.slow),
        pytest.param(TINY, 10, 12, marks=pytest.mark.slow),
        pytest.param(TINY, 3, 3, marks=pytest.mark.slow),
    ],
)
def test_four_devices_agree_with_one(tmp_path, base, runs, population):
    """Two runs split the batch in two, three split it in four, and ten need filler members."""
    config = base | {"sweep": {"seed": list(range(runs))}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    result = run_command(
        "sweep", "--config", "config.json", "--workdir", "four", cwd=tmp_path, env=environment
    )
    assert result.returncode == 0, result.stdout + result.stderr
    run_sweep(config, tmp_path / "one")

    listed = pd.read_csv(tmp_path / "four/runs.csv")
    assert listed.seed.tolist() == list(range(runs)) and listed.run_id.is_unique
    assert set(zip(listed.devices, listed.population, strict=True)) == {("4 x cpu", population)}
    for name in ("curves.csv", "training.csv"):
        one, four = (pd.read_csv(tmp_path / folder / name) for folder in ("one", "four"))
        pd.testing.assert_frame_equal(four, one, rtol=0, atol=1e-5)
