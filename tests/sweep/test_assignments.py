"""A sweep that is planned once, and whose workers keep to their own units."""

import os
import re

import pytest
from tiny import TINY, run_command

from pe_research.errors import UsageError
from pe_research.sweep import status
from pe_research.sweep.assignments import assign, work
from pe_research.sweep.expansion import expand
from pe_research.workdir.store import Workdir

pytestmark = pytest.mark.usefixtures("no_figures")
SMALL = {"train.steps": 2, "eval.lengths": [4], "engine.population": 1, "engine.buckets": 1}


def assigned(file, workdir, units, world_size, last_reports=False, **changes):
    sweep = expand(TINY, SMALL | {"sweep.seed": list(range(units))} | changes)
    store = Workdir.open(workdir, may_be_new=True)
    assignment, _ = assign(sweep, store, "refuse", {}, world_size, last_reports)
    file.write_bytes(assignment.encoded())
    return assignment


@pytest.fixture
def requests(gcs):
    """The path of each request to the bucket."""
    seen = []
    gcs.fault = lambda method, path, body: seen.append(path)
    return seen


@pytest.mark.slow
def test_a_worker_touches_only_its_unit_however_many_there_are(tmp_path, gcs, requests):
    counts = []
    for units in (2, 12):
        assignment = assigned(tmp_path / "file", f"gs://bucket/{units}", units, units)
        before = dict(gcs.objects)
        requests.clear()
        results = work(tmp_path / "file", 1, workers=1)
        assert list(results.runs.status) == ["done"] and not results.reported
        (own,) = assignment.shares[1]
        assert set(re.findall(r"units/(\w*)", " ".join(requests))) == {own}
        assert gcs.objects.items() >= before.items()
        assert all(f"/units/{own}/" in name for name in gcs.objects.keys() - before.keys())
        counts.append(sum("running.json" not in path and "upload" not in path for path in requests))
    assert counts[0] == counts[1]  # But for the heartbeat, which goes by the clock.


@pytest.mark.slow
def test_the_last_worker_reports_what_this_launch_asked_for(tmp_path, monkeypatch):
    workdir, file = tmp_path / "out", tmp_path / "file"
    assignment = assigned(file, workdir, 2, 3, last_reports=True)
    assigned(tmp_path / "later", workdir, 2, 1, **{"eval.lengths": [5]})
    assert not work(file, 2, workers=1).reported  # An idle rank.
    assert not work(file, 1, workers=1).reported and not (workdir / "report.html").exists()
    results = work(file, 0, workers=1)
    assert results.reported and list(results.runs.status) == ["done", "done"]
    assert set(results.curves.x) == {4} and (workdir / "report.html").exists()
    assert assignment.has_ended() and assignment.busy == [0, 1]
    assert not assigned(tmp_path / "again", workdir, 2, 3).busy
    assert not work(file, 1, workers=1).reported
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")  # As after an outage during the report.
    assert work(file, 1, workers=1).reported


def test_an_early_worker_reads_few_units_to_see_that_it_is_not_the_last(tmp_path, requests):
    assignment = assigned(tmp_path / "file", "gs://bucket/out", 12, 3)
    requests.clear()
    assert not assignment.has_ended()
    assert len(set(re.findall(r"units/(\w*)", " ".join(requests)))) == 1


def test_a_unit_that_failed_in_an_earlier_launch_has_not_ended(tmp_path):
    assignment = assigned(tmp_path / "file", tmp_path / "out", 1, 1)
    assignment.units()[0].failed.write({"error": "Earlier", "traceback": ""})
    assert assignment.has_ended()
    assert not assigned(tmp_path / "file", tmp_path / "out", 1, 1).has_ended()


def test_a_worker_without_the_data_fails_no_unit(tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(" ".join(map(str, range(2000))))
    text = {"task": f"text(path={str(corpus)!r})", "model.kind": "decoder", "encoding": "rope"}
    assigned(tmp_path / "file", tmp_path / "out", 1, 1, **text)
    corpus.write_text(" ".join(map(str, range(2001))))
    with pytest.raises(UsageError, match="data here is not the data"):
        work(tmp_path / "file", 0)
    corpus.unlink()
    with pytest.raises(UsageError, match=r"corpus\.txt is not a file"):
        work(tmp_path / "file", 0)
    assert list(status(tmp_path / "out").status) == ["waiting"]


def test_mistakes_are_named(tmp_path):
    file = tmp_path / "file"
    (unit,) = assigned(file, tmp_path / "out", 1, 1).units()
    with pytest.raises(UsageError, match="counts from 0"):
        work(file, -1)
    unit.plan_file.remove()
    with pytest.raises(UsageError, match="Launch the sweep again"):
        work(file, 0)
    (tmp_path / "out").rename(tmp_path / "elsewhere")
    with pytest.raises(UsageError, match="every machine shares"):
        work(file, 0)
    for text in ("", "[]", '{"task": "parity"}'):
        file.write_text(text)
        with pytest.raises(UsageError, match="is not an assignment"):
            work(file, 0)


@pytest.mark.slow
def test_a_worker_that_finds_no_gpu_exits_with_2(tmp_path):
    assigned(tmp_path / "file", tmp_path / "out", 1, 1)
    environment = os.environ | {"JAX_PLATFORMS": "cuda,cpu", "CUDA_VISIBLE_DEVICES": ""}
    result = run_command("work", f"--assignment={tmp_path}/file", "--rank=0", env=environment)
    assert result.returncode == 2 and "JAX cannot start on that here" in result.stderr
