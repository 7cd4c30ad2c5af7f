"""The Ray launcher: its tasks alone, and then on two nodes on loopback."""

import contextlib
import dataclasses
import importlib.util
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import ray_tasks
import shipping
from launching import (
    AWKWARD,
    DEADLINE,
    RealSweep,
    awkward_sweep,
    kill_tree,
    probe_fork,
    records,
    write,
)
from needs import require

# Prints the head's address, and at a line of input adds a node and prints its process id.
CLUSTER = """
from ray.cluster_utils import Cluster

cluster = Cluster()
options = {"wait": False, "num_cpus": 1, "dashboard_agent_listen_port": 0}  # Any free port.
options["memory"] = 2 * 10**9  # What a task asks for, however little this machine has free.
cluster.add_node(include_dashboard=False, **options)
print(cluster.address, flush=True)
input()
node = cluster.add_node(**options)
print(node.all_processes["raylet"][0].process.pid, flush=True)
input()
"""


# As KubeRay and Ray leave a task of one chip, on a host of a slice.
NODE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_PROCESS_BOUNDS": "2,2,1",
    "TPU_WORKER_HOSTNAMES": "absent",
    "TPU_WORKER_ID": "3",
    "TPU_PROCESS_ADDRESSES": "first:8471,second:8471",
    "TPU_VISIBLE_CHIPS": "2",
    "MEGASCALE_NUM_SLICES": "2",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9",
}


@pytest.fixture
def task(tmp_path, monkeypatch):
    """Runs rank 1 of a fork that trains nothing, here. Returns what it asks for and its status."""
    probe_fork(tmp_path, monkeypatch)

    def task(*flags, **changes):
        shipment = shipping.prepare(awkward_sweep(tmp_path, "out"))
        asked, worker = ray_tasks._task(ray_tasks._parser().parse_args(flags), shipment)
        shipment.assign(None)
        probe = SimpleNamespace(**runpy.run_path(tmp_path / "fork/pe_research/cli.py"))
        with mock.patch.dict(os.environ, NODE), monkeypatch.context() as patch:
            patch.setitem(sys.modules, "pe_research.cli", probe)
            patch.setattr(sys, "path", list(sys.path))
            patch.chdir(tmp_path)  # So that it is restored.
            return asked, dataclasses.replace(worker, **changes).run(shipment.archive(), 1)

    return task


@pytest.mark.parametrize(
    ("flags", "asked", "variables"),
    [
        (
            "",
            {"num_cpus": 1, "memory": 2e9},
            {"PE_RESEARCH_CORES": "1", "PE_RESEARCH_MEMORY": "2000000000"},
        ),
        (
            "--cpus=3",
            {"num_cpus": 3, "memory": 6e9},
            {"PE_RESEARCH_CORES": "3", "PE_RESEARCH_MEMORY": "6000000000"},
        ),
        (
            "--gpus=2 --memory-gb=0.5",
            {"num_cpus": 1, "num_gpus": 2, "memory": 5e8},
            {"JAX_PLATFORMS": "cuda,cpu", "XLA_CLIENT_MEM_FRACTION": None}
            | {"PE_RESEARCH_CORES": None, "PE_RESEARCH_MEMORY": "500000000"},
        ),
        (
            "--gpus=0.25",
            {"num_cpus": 1, "num_gpus": 0.25},
            {"XLA_CLIENT_MEM_FRACTION": "0.1875", "XLA_PYTHON_CLIENT_MEM_FRACTION": None},
        ),
        (
            "--tpus=1 --env=TPU_MINE=a=b",
            {"num_cpus": 1, "resources": {"TPU": 1}},
            {"JAX_PLATFORMS": "tpu,cpu", "TPU_VISIBLE_CHIPS": "2", "TPU_MINE": "a=b"}
            | {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"}
            | {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
            | {"TPU_PROCESS_ADDRESSES": None, "MEGASCALE_NUM_SLICES": None},
        ),
    ],
)
def test_a_task_keeps_to_what_it_asks_for(task, tmp_path, flags, asked, variables):
    assert task(*flags.split()) == (asked | {"max_retries": 20}, 0)
    record = records(tmp_path)["1-0"]
    assert {name: record["env"].get(name) for name in variables} == variables
    assert record["argv"][2:] == ["--workers=1", "--rank=1"]
    assert list(map(len, record["assignment"]["shares"])) == [1, 1]


@pytest.mark.parametrize("variable", ["TPU_PROCESS_BOUNDS=2,2,1", "TPU_WORKER_HOSTNAMES=absent"])
def test_a_tpu_task_that_joins_or_awaits_its_peers_gives_up(task, tmp_path, capsys, variable):
    assert task("--tpus=4", f"--env={variable}", start_seconds=1)[1] == 2
    assert "system of one host" in capsys.readouterr().err and not records(tmp_path)


def test_only_a_signal_or_a_bucket_that_is_away_is_tried_again(task, monkeypatch):
    monkeypatch.setenv("RANK1", "143 69 2 1")
    for status in (143, 69):
        with pytest.raises(InterruptedError, match=str(status)):
            task(retry_seconds=0)
    assert [task()[1], task()[1]] == [2, 1]


def test_a_dry_run_prints_a_task_for_each_unit(tmp_path, capsys):
    sweep = awkward_sweep(tmp_path, tmp_path / "out")
    assert ray_tasks.main(["--dry-run", "--gpus=2", *sweep]) == 0
    printed = capsys.readouterr().out
    assert "'num_gpus': 2" in printed and "'JAX_PLATFORMS': 'cuda,cpu'" in printed
    assert re.findall(r"^pe-research work .* --rank=(\d)$", printed, re.M) == ["0", "1"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flag", ["--gpus=1.5", "--gpus=0", "--gpus=nan", "--memory-gb=inf", "--memory-gb=4G", "--env=A"]
)
def test_a_bad_value_is_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        ray_tasks.main([flag])
    assert f"argument {flag.partition('=')[0]}:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--workers=2", "Remove --workers"),
        ("--address=auto", "not installed"),
        ("--address=127.0.0.1", "not HOST:PORT"),
        ("--address=127.0.0.1:{port}", "Run `ray start`"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, capsys, flag, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flag = flag.format(port=deaf.getsockname()[1])
        arguments = [flag, *awkward_sweep(tmp_path, tmp_path / "out")]
        assert shipping.exit_status(ray_tasks.main, arguments) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@contextlib.contextmanager
def cluster(home, monkeypatch):
    # Without this file, the head asks the cloud metadata address which cloud it is on.
    write(home, {"ray_bootstrap_config.yaml": "{}"})
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_health_check_period_ms", "1000")
    monkeypatch.setenv("RAY_raylet_start_wait_time_s", str(DEADLINE))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Short, for sockets.
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        monkeypatch.setenv("TMPDIR", scratch)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as process:
            try:
                yield process
            finally:
                kill_tree(process.pid)


@pytest.mark.slow
def test_a_sweep_outlives_a_node(tmp_path, monkeypatch):
    require(importlib.util.find_spec("ray"), "Needs the `ray` extra.")
    sweep = RealSweep(tmp_path, tmp_path / "results" / AWKWARD)
    with cluster(tmp_path / "home", monkeypatch) as nodes:
        address = nodes.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        with sweep.launched("ray_tasks.py", f"--address={address}") as launcher:
            assert sweep.wait_until_held(1, launcher, nodes) == [0, 10]
            sweep.spoil_the_originals()
            print("grow", file=nodes.stdin, flush=True)
            assert sweep.wait_until_held(2, launcher, nodes) == [10, 10]
            kill_tree(int(nodes.stdout.readline()))
            sweep.release()
            assert launcher.wait(DEADLINE) == 0
    sweep.assert_each_run_done_once(workers=3)
