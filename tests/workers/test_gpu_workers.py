"""Workers on GPUs that are only described, and an accelerator's ways on a CPU."""

import dataclasses
import shutil
import threading
import types

import jax
import numpy as np
import pytest
from tiny import TINY, members_of, recipe_of

from pe_research.errors import UsageError
from pe_research.sweep import run_sweep
from pe_research.sweep.expansion import expand
from pe_research.sweep.planning import record_units
from pe_research.training import population as populations
from pe_research.training.buckets import evaluation_buckets
from pe_research.training.devices import DeviceBudget, Program
from pe_research.training.population import Population
from pe_research.workdir.store import Workdir
from pe_research.workers import gpus, handles, worker

REFUSAL = gpus._refusal_of_a_second_process


@pytest.fixture
def cards(monkeypatch):
    """Describes a host with many cores, and that many GPUs."""

    def install(count, pool=60e9, reserved=0):
        stats = {"bytes_limit": pool, "pool_bytes": reserved}
        devices = [
            types.SimpleNamespace(local_hardware_id=n, memory_stats=lambda: stats)
            for n in range(count)
        ]
        monkeypatch.setattr(gpus, "local_gpus", lambda: devices)

    monkeypatch.setattr(gpus, "_refusal_of_a_second_process", str)
    monkeypatch.setattr(handles, "_most_on_the_host", lambda _: 64)
    for name in ("CUDA_VISIBLE_DEVICES", gpus._FRACTION, gpus._OLD_FRACTION):
        monkeypatch.delenv(name, raising=False)
    return install


@pytest.fixture(scope="module")
def units(tmp_path_factory):
    changes = {"sweep.seed": list(range(10)), "engine.population": 1}
    workdir = Workdir.open(tmp_path_factory.mktemp("gpus"), may_be_new=True)
    return record_units(expand(TINY, changes), workdir, "refuse", {})[0]


def shares(workers):
    found = [gpus.environment(number, workers) for number in range(workers)]
    (fraction,) = {each.get(gpus._FRACTION) for each in found}
    return [each["CUDA_VISIBLE_DEVICES"] for each in found], fraction


@pytest.mark.parametrize(
    ("count", "workers", "expected"),
    [
        (1, 3, (["0", "0", "0"], "0.25")),
        (2, 2, (["0", "1"], "0.75")),
        (2, 3, (["0", "1", "0"], "0.375")),
        (8, 3, (["0,3", "1,4", "2,5"], "0.75")),
    ],
)
def test_a_worker_has_its_own_cards_or_a_share_of_one(cards, count, workers, expected):
    cards(count)
    assert shares(workers) == expected


def test_workers_keep_to_the_cards_and_the_memory_of_their_job(cards, monkeypatch):
    cards(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-8f3")
    monkeypatch.setenv(gpus._FRACTION, "0.5")
    assert shares(4) == (["5", "GPU-8f3", "5", "GPU-8f3"], "0.25")
    monkeypatch.delenv(gpus._FRACTION)
    monkeypatch.setenv(gpus._OLD_FRACTION, "0.9")
    assert shares(4)[1] is None and gpus.environment(0, 4)[gpus._OLD_FRACTION] == "0.45"


def test_a_worker_s_process_is_given_its_share(cards, units, monkeypatch):
    cards(2)
    monkeypatch.setattr(handles, "command", lambda *_: ["env"])
    child = handles.ProcessHandle(threading.Event(), 1, 4)._start(units[0])
    lines = child.process.communicate()[0].decode().splitlines()
    share = {"JAX_PLATFORMS=cuda,cpu", "CUDA_VISIBLE_DEVICES=1", f"{gpus._FRACTION}=0.375"}
    assert share <= set(lines)


def test_small_units_share_gpus_unasked_and_a_large_one_takes_them_all(cards, units):
    needed = gpus.run_bytes(units[0].first_run.recipe(), expand(TINY).evaluation) * 2 / 0.7
    for count, pool, expected in [
        (1, 60e9, 4),
        (2, 60e9, 8),
        (4, 60e9, 10),
        (2, 3.5 * needed, 6),
        (2, 1.5 * needed, 1),
    ]:
        cards(count, pool)
        assert handles.count_workers(None, units) == expected
    assert handles.count_workers(5, units) == 5
    cards(8)
    assert handles.count_workers(None, units[:5]) == 4  # Two cards each, and none idle.


def test_a_process_that_holds_the_card_works_alone(cards, units):
    cards(1, reserved=60e9)
    assert handles.count_workers(None, units) == 1
    with pytest.raises(UsageError, match=r"has reserved the GPU's memory.*--workers 1"):
        handles.worker_limit(2)


@pytest.mark.slow
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine with no GPU")
def test_a_card_that_takes_no_second_process_is_not_shared(cards, units, monkeypatch):
    cards(1)
    monkeypatch.setattr(gpus, "_refusal_of_a_second_process", REFUSAL)
    assert handles.count_workers(None, units) == 1
    with pytest.raises(UsageError, match=r"second process cannot use the GPU \(.*cuda"):
        handles.worker_limit(2)


def test_an_accelerator_scores_in_fewer_buckets():
    on_a_core, on_a_chip = (evaluation_buckets(recipe_of(), range(1, 501), 1000, n) for n in (0, 1))
    assert len(on_a_chip) < len(on_a_core) / 2
    assert [size for bucket in on_a_chip for size in bucket] == list(range(1, 501))


@pytest.mark.slow
def test_steps_go_in_chunks_unless_they_are_slow(monkeypatch):
    recipe, counts, dispatch = recipe_of(encoding="alibi", train__steps=200), [], Program.map
    singly, chunked = (
        Population(recipe, members_of([0, 1]), (6,), DeviceBudget(1e9, on_accelerator=flag))
        for flag in (False, True)
    )
    start, reported = singly.initial_state(), []
    expected = singly.train(start, 3, 23)

    def counting(self, *arguments):
        counts.append(int(arguments[-1][0][2]))
        return dispatch(self, *arguments)

    monkeypatch.setattr(Program, "map", counting)
    found = chunked.train(start, 3, 23)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), found, expected)

    monkeypatch.setattr(populations, "_AHEAD_SECONDS", np.inf)
    counts.clear()
    quick = chunked.train(start, 0, 200, reported.append)
    assert counts[-3:] == [32, 32, 8] and sum(counts) == 200 and sum(reported) == 2 * 200

    monkeypatch.setattr(populations, "_AHEAD_SECONDS", 0)
    counts.clear()
    jax.tree.map(np.testing.assert_array_equal, chunked.train(start, 0, 200), quick)
    assert counts == [1] * 200


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_programs_compile_while_the_first_unit_trains(tmp_path, monkeypatch):
    """Training waits until all are there, which takes for ever unless other threads make them."""
    config = TINY | {"encoding": "none", "eval": {"lengths": [4], "examples": 8}}
    config |= {"engine": {"buckets": 2}, "sweep": {"encoding": ["none", "alibi"]}}
    programs, changed = [], threading.Condition()
    build, train, budget = Program.__init__, Population.train, worker.local_budget

    def noting(self, *arguments):
        build(self, *arguments)
        if arguments[-1].on_accelerator:  # The probe has programs of its own.
            with changed:
                programs.append(self)
                changed.notify_all()

    def waiting(self, *arguments):
        with changed:
            assert changed.wait_for(lambda: len(programs) >= 6, 300)
        return train(self, *arguments)

    monkeypatch.setattr(Program, "__init__", noting)
    monkeypatch.setattr(Population, "train", waiting)
    monkeypatch.setattr(
        worker,
        "local_budget",
        lambda *given: dataclasses.replace(budget(*given), cores=0, on_accelerator=True),
    )
    assert not run_sweep(config, tmp_path, workers=1).failed
    # Each unit has two to train and one to score. The second takes its own from the compile cache.
    assert len(programs) == 9
