"""`upload`, and the mirror beside a sweep: the process that sends, and how it fails."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys

import mirroring
import pandas as pd
import psutil
import pytest
from mirroring import (
    ACCURACY,
    KEY,
    assert_mirrors,
    offline_runs,
    train,
    wait_until,
)
from tiny import TINY, run_command

from pe_research.cli import main
from pe_research.errors import UsageError
from pe_research.mirror import Mirror, sender, supervisor
from pe_research.runs.config import WandbSettings
from pe_research.sweep import evaluate, run_sweep, upload
from pe_research.workdir.store import Workdir

server, workdir, unit = mirroring.server, mirroring.workdir, mirroring.unit


def test_upload_needs_no_method_and_writes_no_key(workdir, server, tmp_path, capsys):
    for path in workdir.glob("units/*/unit.json"):
        path.write_text(path.read_text().replace("learned", "from_a_lost_plugin"))
    assert main(["upload", "--workdir", str(workdir), "--project", "paper"]) == 0
    assert "project paper, group study" in capsys.readouterr().out
    finished, stopped = server.runs.values()
    assert (finished.project, finished.group) == ("paper", "study")
    assert finished.curve(ACCURACY, "length") == [(4, 0.4375), (8, 0.4453125)]
    assert len(stopped.history) == 6 and stopped.summary["status"] == "waiting"
    assert pd.read_csv(io.BytesIO(finished.files["runs.csv"])).seed.tolist() == [0, 1]
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


def test_upload_refuses_bad_input(workdir, tmp_path):
    with pytest.raises(UsageError, match="holds no sweep"):
        upload(tmp_path / "nothing")
    with pytest.raises(UsageError, match="project cannot be"):
        upload(workdir, project="a/b")


def test_the_environment_can_forbid_going_online(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with pytest.raises(ConnectionError, match="WANDB_MODE=offline forbids"):
        sender._require_login()


def replace_client(source, tmp_path, monkeypatch):
    """In child processes."""
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/wandb.py").write_text(source)
    paths = [str(tmp_path / "broken"), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))


def complaints(said):
    return [line for line in said if "failed" in line]


def mirror_of(workdir, said, mode="online"):
    store = Workdir.open(workdir)
    return Mirror(store, store.units()[:1], WandbSettings(mode=mode), said.append)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["no login", "its process died"])
def test_upload_says_why_it_failed(cause, workdir, server, monkeypatch, capsys):
    if cause == "no login":
        monkeypatch.delenv("WANDB_API_KEY")
    else:
        replace_client("import os; os.kill(os.getpid(), 9)", workdir.parent, monkeypatch)
    assert main(["upload", "--workdir", str(workdir)]) == 1
    assert cause in capsys.readouterr().err and not server.runs


@pytest.mark.slow
@pytest.mark.parametrize(("path", "fault"), [("graphql", 429), ("file_stream", "hang")])
def test_a_stalled_client_is_killed_and_reported(path, fault, workdir, server, monkeypatch):
    server.faults[path] = fault
    said, before = [], set(psutil.Process().children(recursive=True))
    with mirror_of(workdir, said) as mirror:
        assert server.troubled.wait(180)
        started = set(psutil.Process().children(recursive=True)) - before
        monkeypatch.setattr(supervisor, "PATIENCE_SECONDS", 0.1)
        mirror.finish()
    (message,) = complaints(said)
    assert "stopped answering" in message and f"pe-research upload --workdir {workdir}" in message
    assert len(started) >= 2  # The sender, and the client's service.
    wait_until(lambda: all(not p.is_running() or p.status() == "zombie" for p in started))


@pytest.mark.slow
def test_a_mirror_follows_its_own_units_and_outlasts_an_outage(unit, workdir, server, monkeypatch):
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(supervisor, "RETRY_SECONDS", 0.05)
    unit.done.remove()
    shutil.rmtree(workdir / "units" / unit.id / "scores")
    train(unit, 100)
    server.faults["file_stream"] = 403
    said = []
    with mirror_of(workdir, said) as mirror:
        wait_until(lambda: complaints(said))
        server.faults.clear()
        (run,) = server.runs.values()
        wait_until(lambda: len(run.history) == 25)
        train(unit, 200)
        mirror.finish()
    assert len(run.history) == 50 and len(server.runs) == 1 and len(complaints(said)) == 1


@pytest.mark.slow
def test_ranks_a_relaunch_and_evaluate_mirror_a_real_sweep_once(tmp_path):
    out = tmp_path / "out"
    changes = {"wandb.mode": "offline", "wandb.entity": "team", "encoding": "none"}
    changes |= {"sweep.train.learning_rate": [1e-3, 3e-4], "eval.splits": ["test"]}
    changes |= {"engine.population": 1, "sweep.seed": [0]}
    for rank in (0, 1):
        run_sweep(TINY, out, changes, workers=1, rank=rank, world_size=2)
        assert len(offline_runs(out)) == rank + 1
    run_sweep(TINY, out, changes | {"eval.lengths": [4, 6, 9]}, workers=1)
    results = evaluate(out, lengths=[5], workers=1)
    runs = {run.config["unit"]: run for run in offline_runs(out)}
    assert runs.keys() == set(results.runs.unit)
    for member in results.runs.itertuples():
        run, label = runs[member.unit], {1e-3: "lr=1e-3", 3e-4: "lr=3e-4"}[member.learning_rate]
        assert (run.entity, run.project, run.group) == ("team", "pe_research", "out")
        rows = results.curves.query(f"run_id == '{member.run_id}' and metric == 'accuracy'")
        name = f"test/accuracy_mean/{label},batch_size=16,examples=24"
        assert_mirrors(run, rows, name, "length", "x", "value")
        rows = results.training[results.training.run_id == member.run_id]
        assert_mirrors(run, rows, f"train/loss_mean/{label}", "step", "step", "loss")
        assert len(run.history) == 24 and run.summary["status"] == "done"


@pytest.mark.slow
def test_wandb_is_imported_only_if_asked_for_and_may_be_broken(workdir, tmp_path, monkeypatch):
    source = f"open({str(tmp_path / 'imported')!r}, 'w').close()\nraise ImportError('bad {KEY}')"
    replace_client(source, tmp_path, monkeypatch)
    command = ["sweep", "--config", workdir / "config.json", "--workdir", workdir, "--keep-changed"]
    command += ["--config.sweep.seed=0,1", "--workers", 1]
    assert main(list(map(str, command))) == 0
    assert not (tmp_path / "imported").exists() and not (workdir / "wandb").exists()
    result = run_command(*command, "--config.wandb.mode=online")
    assert result.returncode == 0 and "of which 0 to do" in result.stderr
    assert result.stderr.count("Mirroring to W&B failed (ImportError: bad <key>)") == 1, (
        result.stderr
    )


@pytest.mark.slow
def test_a_hung_server_holds_up_neither_training_nor_sigterm(tmp_path, server):
    server.faults["file_stream"] = "hang"
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"encoding": "none"}))
    # With endless patience, a sweep that waited for W&B would never end.
    script = (
        "import sys; from pe_research.mirror import supervisor as s; "
        "s.PATIENCE_SECONDS, s.POLL_SECONDS = float('inf'), 0.5; "
        "from pe_research.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "sweep", "--config=config.json", "--workdir=out"]
    command += ["--config.train.steps=1000000"]
    command += ["--config.train.checkpoint_every=50", "--config.engine.buckets=1"]
    with subprocess.Popen([*command, "--config.wandb.mode=online"], cwd=tmp_path) as sweep:
        try:
            assert server.troubled.wait(180)
            (unit,) = Workdir.open(tmp_path / "out").units()
            step = unit.step()
            wait_until(lambda: unit.step() > step)
            family = psutil.Process(sweep.pid).children(recursive=True)
            sweep.terminate()
            assert sweep.wait(180) == 128 + signal.SIGTERM
        finally:
            sweep.kill()
    assert len(family) >= 2 and unit.status() == "waiting"
    wait_until(lambda: all(not p.is_running() or p.status() == "zombie" for p in family))
