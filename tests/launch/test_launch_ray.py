"""The Ray launcher: its tasks alone, and then on two nodes on loopback."""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import tempfile

import pytest
import ray_tasks
import shipping
from launching import AWKWARD, DEADLINE, RealSweep, awkward_sweep, kill_tree, write
from needs import require

# Prints the head's address, and at a line of input adds a node and prints its process id.
CLUSTER = """
from ray.cluster_utils import Cluster

cluster = Cluster()
options = {"wait": False, "num_cpus": 1, "dashboard_agent_listen_port": 0}  # Any free port.
cluster.add_node(include_dashboard=False, **options)
print(cluster.address, flush=True)
input()
node = cluster.add_node(**options)
print(node.all_processes["raylet"][0].process.pid, flush=True)
input()
"""


@pytest.mark.parametrize(
    ("flag", "texts"),
    [
        ("--cpus=3", ["'num_cpus': 3", "'JAX_PLATFORMS': 'cpu'"]),
        ("--gpus=2", ["'num_gpus': 2", "'JAX_PLATFORMS': 'cuda,cpu'"]),
        ("--tpus=8", ["{'TPU': 8}", "'TPU_CHIPS_PER_PROCESS_BOUNDS': '2,4,1'"]),
    ],
)
def test_a_dry_run_prints_a_task_for_each_unit(tmp_path, capsys, flag, texts):
    assert ray_tasks.main(["--dry-run", flag, *awkward_sweep(tmp_path, tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in texts) and printed.count("pe-research sweep") == 2
    assert all(f"--world-size=2 --rank={rank}\n" in printed for rank in (0, 1))
    assert not (tmp_path / "out").exists()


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
    assert message in capsys.readouterr().err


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
