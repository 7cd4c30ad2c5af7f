"""The W&B mirror, with the real client: offline, and online against a stand-in on loopback."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mirroring
import pytest
from mirroring import (
    ACCURACY,
    KEY,
    LOSS,
    assert_mirrors,
    finish,
    offline_runs,
    score,
    send,
    train,
    wait_until,
)
from tiny import TINY
from wandb_stand_in import read_offline

from pe_research.errors import UsageError
from pe_research.mirror import sender
from pe_research.mirror.layout import snapshot
from pe_research.mirror.sender import Sender
from pe_research.runs.config import WandbSettings
from pe_research.sweep.expansion import expand
from pe_research.workdir import tables
from pe_research.workdir.folder import LocalFolder
from pe_research.workdir.store import Unit, Workdir

server, workdir, unit = mirroring.server, mirroring.workdir, mirroring.unit


def test_the_section_changes_no_run_and_refuses_mistakes():
    mirrored = expand(TINY, {"wandb.mode": "online", "wandb.project": "p", "wandb.group": "a/b"})
    assert mirrored.runs == expand(TINY).runs and expand(mirrored.config).wandb == mirrored.wandb
    for overrides, message in [
        ({"sweep.wandb.group": ["a", "b"]}, "does not change a model"),
        ({"wandb.mode": "on"}, "disabled, offline, online"),
        ({"wandb.project": "team/p"}, "wandb.project cannot be"),
        ({"wandb.group": ""}, "1 to 128 characters"),
        ({"wandb.api_key": KEY}, "Unknown key"),
    ]:
        with pytest.raises(UsageError, match=message):
            expand(TINY, overrides)


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_points_come_once_and_never_go_stale(mode, unit, workdir, server):
    def current():
        if mode == "online":  # Only the server knows what it has.
            shutil.rmtree(workdir / "wandb", ignore_errors=True)
        send(unit, mode)
        (run,) = offline_runs(workdir) or [r for r in server.runs.values() if r.group == "study"]
        return run

    unit.done.remove()
    shutil.rmtree(workdir / "units" / unit.id / "scores")
    train(unit, 14)  # In the middle of a window.
    first = current()
    assert [step for step, _ in first.curve(LOSS, "step")] == [4, 8, 12]

    train(unit, 400)
    score(unit, [16])
    assert not current().curve(ACCURACY, "length")
    score(unit, [8])
    finish(unit)
    assert [n for n, _ in current().curve(ACCURACY, "length")] == [8, 16]

    score(unit, [12])
    finish(unit)
    current()
    run = current()
    assert run.id == first.id and len(run.history) == 103
    assert [n for n, _ in run.curve(ACCURACY, "length")] == [8, 16, 12]
    assert [step for step, _ in run.curve(LOSS, "step")] == list(range(4, 401, 4))

    for generation, code in [(1, 1), (2, 0)]:  # Trained with other code, then as at first.
        train(unit, 400, code)
        finish(unit)
        run = current()
        rows = tables.training_table([unit]).query("run_id < 'run3'")
        assert_mirrors(run, rows, LOSS, "step", "step", "loss")
        assert run.id == first.id.replace("-0", f"-{generation}")
    if mode == "online":
        assert [run.group for run in server.runs.values()] == ["study-retired"] * 2 + ["study"]


def test_an_upload_that_was_cut_off_or_deleted_is_made_good(unit, server):
    send(unit, "online", trust_receipts=False)
    (run,) = server.runs.values()
    whole = run.curve(LOSS, "step")
    del run.history[30:]
    run.summary["_step"] = 20  # A summary follows its rows.
    send(unit, "online", trust_receipts=False)
    assert run.curve(LOSS, "step") == whole and len(whole) == 100

    server.deleted[server.runs.popitem()[0]] = 410
    send(unit, "online", trust_receipts=False)
    assert [run.curve(LOSS, "step") for run in server.runs.values()] == [whole]


def test_refused_data_is_an_error_and_sent_data_is_not_sent_again(unit, server):
    server.faults["file_stream"] = 403
    with pytest.raises(ConnectionError, match="403"):
        send(unit, "online")
    server.faults.clear()
    send(unit, "online")
    assert len(server.runs.popitem()[1].history) == 102
    send(unit, "online")
    assert not server.runs


def test_two_senders_take_turns(unit, server, monkeypatch):
    server.faults["graphql"] = "hang"
    sleeps = []
    clock = SimpleNamespace(sleep=lambda _: (sleeps.append(1), time.sleep(0.05)))
    monkeypatch.setattr(sender, "time", clock)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(send, unit, "online")
        assert server.troubled.wait(180)
        second = threads.submit(send, unit, "online", trust_receipts=False)
        try:
            wait_until(lambda: sleeps or second.done())
        finally:
            server.faults.clear()
            server.resume.set()
        first.result(), second.result()
    (run,) = server.runs.values()
    assert len(run.history) == 102


def test_a_run_that_two_units_hold_is_sent_by_one(unit):
    unit.repeats.update({"run0", "run6"})
    seen = snapshot(unit)
    assert all(set(t.run_id) <= {f"run{n}" for n in range(1, 6)} for t in seen.files.values())
    assert (seen.summary["seeds/lr=1e-3"], seen.summary["seeds/lr=25e-5"]) == (2, 3)


def test_an_unreadable_unit_keeps_no_other_back(unit, workdir, server):
    unit.training.write({"step": 400})
    units = Workdir.open(workdir).units()
    problem, fine = sender._events(Sender(WandbSettings(mode="online"), True), units)
    assert str(unit.folder) in problem and not fine
    assert [run.config["unit"] for run in server.runs.values()] == [units[1].id]


def test_a_read_only_workdir_can_be_sent(unit, server, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(LocalFolder, "write", refuse)
    send(unit, "online")
    assert [len(run.history) for run in server.runs.values()] == [102]


def test_offline_runs_go_into_a_bucket_and_wandb_sync_takes_them(
    unit, workdir, gcs, server, tmp_path
):
    for name in LocalFolder(str(workdir)).sizes():
        gcs.objects[f"study/{name}"] = (workdir / name).read_bytes()
    send(Unit(Workdir.open("gs://bucket/study"), unit.id), "offline")
    for name, contents in gcs.objects.items():
        LocalFolder(str(tmp_path / "download")).write(name, contents)
    (folder,) = tmp_path.glob("download/study/wandb/offline-run-*")
    assert not server.runs

    subprocess.run([sys.executable, "-m", "wandb", "sync", folder], cwd=tmp_path, check=True)
    (synced,), written = server.runs.values(), read_offline(folder)
    assert synced.group == "study" and synced.files["runs.csv"] == written.files["runs.csv"]
    assert synced.curve(LOSS, "step") == written.curve(LOSS, "step") and len(synced.history) == 102
