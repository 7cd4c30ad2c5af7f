"""A workdir to mirror, and a stand-in for W&B on loopback."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from wandb_stand_in import Server, read_offline

from pe_research.mirror.sender import Sender
from pe_research.runs.config import WandbSettings
from pe_research.workdir.store import Unit, Workdir

KEY = "5ec2e7" * 6 + "abcd"
LOSS, ACCURACY = "train/loss_mean/lr=1e-3", "test/accuracy_mean/lr=1e-3,examples=16"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Whatever a test does, the client knows no other server, and none of the user's files."""
    server = Server()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    yield server
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
    server.close()


@pytest.fixture
def workdir(tmp_path):
    """A finished unit of two seeds, and a unit that has stopped at a checkpoint."""
    return shutil.copytree(
        Path(__file__).parents[1] / "formats/1/sequences/workdir", tmp_path / "study"
    )


@pytest.fixture
def unit(workdir):
    """Three seeds at each of two rates, and one with weight decay. Seeds 1 and 2 of one diverge."""
    unit = Unit(Workdir.open(workdir), "fe76eb0ac43773b4")
    plan = unit.plan_file.read()
    members = [{"seed": s, "train.learning_rate": r} for r in (1e-3, 2.5e-4) for s in range(3)]
    members.append({"train.weight_decay": 0.1})
    shared = plan["runs"][0]["settings"] | {"train.steps": 400}
    runs = [{"id": f"run{n}", "settings": shared | member} for n, member in enumerate(members)]
    unit.plan_file.write(plan | {"runs": runs})
    shutil.rmtree(workdir / "units" / unit.id / "scores")
    train(unit, 400)
    score(unit, [4, 8])
    finish(unit)
    return unit


def finish(unit):
    unit.done.write({"eval": unit.last_request.read()["eval"], "sizes": unit.result_sizes()})


def train(unit, step, code=0):
    """Records training as a job does, in windows of 4 steps."""
    ends = np.minimum(np.arange(4, step + 4, 4), step)
    loss = np.sin(np.arange(1, 8)[:, None] * ends + code) + 1
    curve = {"step": ends.tolist(), "loss": loss.tolist(), "accuracy": (loss / 2).tolist()}
    diverged_at = [at if at <= step else 0 for at in (0, 18, 40, 0, 0, 0, 0)]
    unit.training.write({"step": step, "diverged_at": diverged_at, "curve": curve})


def score(unit, lengths, **heading):
    heading = {"step": 400, "protocol": "blanks examples=16", "axis": "length"} | heading
    random = np.random.default_rng(list(json.dumps([lengths, heading]).encode()))
    rows = [
        {
            "split": "test",
            "x": n,
            "metrics": {m: random.random(7).tolist() for m in ("accuracy", "loss")},
        }
        for n in lengths
    ]
    unit.score_file(heading["step"], str(len(unit.scores()))).write(
        heading | {"examples": 16, "rows": rows}
    )


def send(unit, mode, trust_receipts=True):
    """In this process, which saves starting one."""
    Sender(WandbSettings(mode=mode, group="study"), trust_receipts).update(unit)


def offline_runs(workdir):
    return [read_offline(path) for path in sorted(workdir.glob("wandb/offline-run-*"))]


def assert_mirrors(run, rows, name, axis, x, value):
    for statistic in ("mean", "min", "max"):
        expected = rows.groupby(x)[value].agg(statistic)
        found = sorted(run.curve(name.replace("_mean", f"_{statistic}"), axis))
        assert len(expected) and [point[0] for point in found] == expected.index.tolist()
        np.testing.assert_allclose([point[1] for point in found], expected, rtol=1e-12)


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
