"""The Cloud TPU launcher, against a stand-in for gcloud."""

import json
import os
import re
import shlex
import signal
import sys

import cloud_tpu
import fake_gcloud
import pytest
import shipping
from launching import (
    AWKWARD,
    DEADLINE,
    RealSweep,
    awkward_sweep,
    probe_fork,
    program,
    records,
    write,
)
from needs import require

from pe_research.errors import UsageError
from pe_research.workers.provenance import revision

PLACE = ["--project=project", "--zone=zone", "--spot"]
THEIRS = {"pe-research": {"node": "pe-research", "hosts": 1, "spot": False, "states": ["ACTIVE"]}}


class Cloud:
    """Puts the stand-in on the PATH, with a `uv` that lends the hosts this Python."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder / "cloud"
        state = {"resources": THEIRS, "calls": [], "lives": [], "faults": {}}
        write(self.folder, {"state.json": json.dumps(state)})
        python, programs = shlex.quote(sys.executable), self.folder / "bin"
        stand_in = shlex.quote(fake_gcloud.__file__)
        program(programs, "gcloud", f'exec {python} -I -S {stand_in} "$@"')
        program(programs, "python3", f'exec {python} -I -S "$@"')
        # Whatever the launcher asks for, nothing here may go looking for a TPU.
        on_cpu = f'JAX_ASKED=$JAX_PLATFORMS JAX_PLATFORMS=cpu exec {python} "$@"'
        program(self.folder, "python", on_cpu)
        uv = '[[ -z $NO_NETWORK ]] && mkdir -p venv/bin && cp "$FAKE_CLOUD/python" venv/bin'
        program(programs, "uv", uv)
        monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("FAKE_CLOUD", str(self.folder))

    def state(self):
        return fake_gcloud.opened(self.folder)

    def calls(self, verb):
        with self.state() as state:
            return [call for call in state["calls"] if call[1] == verb]

    def assert_cleaned_up(self, created):
        assert len(self.calls("create")) == created
        with self.state() as state:
            assert state["resources"] == THEIRS
        assert not list(fake_gcloud.worker_processes(self.folder / "hosts"))


@pytest.fixture
def cloud(tmp_path, monkeypatch, gcs):
    require(sys.platform == "linux", "The stand-in's hosts need Linux.")
    cloud = Cloud(tmp_path, monkeypatch)
    yield cloud
    fake_gcloud.power_off(cloud.folder / "hosts")


@pytest.fixture
def launch(cloud, tmp_path, monkeypatch, capsys):
    """Launches a fork that trains nothing, and returns the exit status and what was printed."""
    probe_fork(tmp_path, monkeypatch)
    monkeypatch.setattr("shipping.Shipment.verdict", lambda self: 0)
    for module in ("cloud_tpu", "queued_resource"):
        monkeypatch.setattr(f"{module}.PATIENCE", 3)

    def launch(*flags, setup="", lives=(["ACTIVE"], ["ACTIVE"]), **faults):
        with cloud.state() as state:
            state.update(lives=lives, faults=faults)
        write(tmp_path, {AWKWARD: setup})
        own = [*PLACE, "--accelerator-type=v5e-8", "--poll=0.1", "--setup", AWKWARD]
        sweep = awkward_sweep(tmp_path, "gs://bucket/a b 'c' $(touch pwned) 100%")
        status = shipping.exit_status(cloud_tpu.main, [*own, *sweep, *flags])
        return status, "".join(capsys.readouterr())

    return launch


@pytest.mark.parametrize(
    ("name", "hosts", "chips"),
    [
        *[("v2-8", 1, 4), ("v3-32", 4, 4), ("v4-8", 1, 4), ("v4-128", 16, 4), ("v5p-16", 2, 4)],
        *[("v5e-1", 1, 1), ("v5litepod-4", 1, 4), ("v5e-8", 1, 8), ("v5litepod-16", 4, 4)],
        *[("v6e-1", 1, 1), ("v6e-8", 1, 8), ("v6e-16", 4, 4), ("v6e-256", 64, 4)],
    ],
)
def test_hosts_and_chips_of_each_family(name, hosts, chips):
    shape = cloud_tpu.parse_slice(name)
    assert (shape.hosts, shape.chips) == (hosts, chips)


@pytest.mark.parametrize("name", ["v4-4", "v4-9", "v5e-2", "v5e-0", "v6e", "tpu7x-8", "v5p--8"])
def test_an_unknown_type_is_refused(name):
    with pytest.raises(UsageError, match="v5e-16"):
        cloud_tpu.parse_slice(name)


def test_each_host_runs_one_isolated_worker_through_dropped_connections(
    launch, cloud, tmp_path, monkeypatch
):
    monkeypatch.setattr("cloud_tpu.PATIENCE", 5)  # One host may meet all four faults.
    status, printed = launch(
        "--accelerator-type=v4-16",
        "--keep-changed",
        setup="export TPU_VISIBLE_CHIPS=3,2,1,0 RANK1='143 0'",
        lives=[fake_gcloud.USUAL_LIFE],
        list=["", "fail"],
        scp=["fail"],
        ssh=["drop", "fail", "drop"],
    )
    assert status == 0
    cloud.assert_cleaned_up(created=1)
    started = records(tmp_path)
    assert list(started) == ["0-0", "1-0", "1-1"]  # Rank 1 stopped on a signal, and went on.
    assert sorted(re.findall(r"^\[(\d)\] rank \1 start (\d)$", printed, re.M)) == [
        tuple(name.split("-")) for name in started
    ]
    for name, record in started.items():
        assert record["argv"][2:] == [
            "--workdir=gs://bucket/a b 'c' $(touch pwned) 100%",
            f"--plugin=.launch/plugins/0/{AWKWARD}.py",
            *["--keep-changed", "--world-size=2", f"--rank={name[0]}"],
        ]
        assert json.loads(record["files"][0])["encoding"] == f"plugged(label={AWKWARD!r})"
        assert record["env"].items() >= {
            ("TPU_PROCESS_BOUNDS", "1,1,1"),
            ("TPU_CHIPS_PER_PROCESS_BOUNDS", "2,2,1"),
            ("TPU_VISIBLE_CHIPS", "3,2,1,0"),
            ("JAX_ASKED", "tpu,cpu"),
            ("PE_RESEARCH_REVISION", revision()),
        }


def test_a_dry_run_calls_nothing_and_prints_what_a_launch_calls(launch, cloud, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "0")
    status, printed = launch("--dry-run")
    with cloud.state() as state:
        assert status == 0 and not state["calls"]
    assert launch()[0] == 0
    for verb in ("create", "list", "ssh", "delete"):
        assert shlex.join(["gcloud", "compute", "tpus", *cloud.calls(verb)[0]]) in printed


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.task=bucket_srot", "Did you mean 'bucket_sort'"),
        ("--workdir=out", "gs://"),
        ("--workers=2", "Remove --workers"),
        ("--name=A $(b)", "--name takes"),
        ("--poll=nan", "--poll takes"),
        ("--setup=missing.sh", "no setup script"),
        ("--create-flag=--zone=elsewhere", "sets --zone itself"),
        ("--zone=elsewhere", "PERMISSION_DENIED"),
    ],
)
def test_a_mistake_costs_no_machine(launch, cloud, flag, message):
    status, printed = launch(flag)
    assert status == 2 and message in printed
    cloud.assert_cleaned_up(created=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "expected", "message", "created"),
    [
        ({"create": ["fail"]}, 1, "Cannot create", 1),
        ({"create": ["drop"]}, 1, "Cannot create", 1),
        ({"lives": [["FAILED"]] * 3}, 1, "There is no more capacity", 3),
        ({"lives": [["SUSPENDED by USER"]]}, 1, "Someone deleted", 1),
        ({"list": ["", "fail", "fail", "fail"]}, 1, "cannot list", 1),
        ({"scp": ["fail"] * 3}, 1, "UNAVAILABLE", 1),
        ({"ssh": ["fail"] * 3}, 1, "firewall", 1),
        ({"scp": ["preempt"]}, 0, "preempted", 2),
        ({"setup": "false"}, 2, "--setup script failed", 1),
        ({"setup": "TPU_PROCESS_BOUNDS=1,1,4"}, 2, "system of one host", 1),
        ({"setup": "export RANK0=1", "delete": ["fail"]}, 1, "host 0 with 1", 1),
    ],
)
def test_nothing_is_left_after_a_failure(launch, cloud, scenario, expected, message, created):
    status, printed = launch(**scenario)
    assert status == expected and message in printed
    cloud.assert_cleaned_up(created)


def test_a_failed_install_gives_the_slice_up(launch, cloud, monkeypatch):
    monkeypatch.setenv("NO_NETWORK", "1")
    status, printed = launch()
    assert status == 2 and "[0] Cannot install" in printed
    cloud.assert_cleaned_up(created=1)


def test_a_mistake_on_one_host_stops_the_others(launch, cloud):
    status, printed = launch("--accelerator-type=v4-16", setup="export RANK0=hang RANK1=2")
    assert status == 2 and "host 1 with 2" in printed
    cloud.assert_cleaned_up(created=1)


@pytest.mark.parametrize(
    ("number", "scenario"),
    [
        (signal.SIGINT, {"create": ["SIGINT"], "delete": ["SIGINT"]}),
        (signal.SIGTERM, {"ssh": ["", "SIGTERM"], "setup": "export RANK0=hang"}),
        # A resource cannot be deleted while it is being provisioned.
        (signal.SIGHUP, {"list": ["", "", "SIGHUP"], "lives": [["PROVISIONING"] * 6 + ["ACTIVE"]]}),
    ],
)
def test_nothing_is_left_after_a_signal(launch, cloud, number, scenario):
    before = signal.signal(number, signal.default_int_handler)  # The tests may run under nohup.
    try:
        assert launch(**scenario)[0] == 128 + number
    finally:
        signal.signal(number, before)
    cloud.assert_cleaned_up(created=1)


def test_a_failed_deletion_says_what_to_run(launch, cloud):
    status, printed = launch(delete=["fail"] * 3)
    assert status == 1
    (command,) = re.findall(r"MAY STILL COST MONEY. Run:\n(.*)", printed)
    assert os.system(command) == 0
    cloud.assert_cleaned_up(created=1)


@pytest.mark.slow
def test_a_sweep_outlives_a_preemption(cloud, tmp_path):
    sweep = RealSweep(tmp_path, "gs://bucket/sweep")
    with sweep.launched("cloud_tpu.py", *PLACE, "--accelerator-type=v4-16", "--poll=1") as launcher:
        assert sweep.wait_until_held(2, launcher) == [10, 10]
        sweep.spoil_the_originals()
        with cloud.state() as state:
            fake_gcloud.preempt(cloud.folder, state)
        sweep.release()
        assert launcher.wait(DEADLINE) == 0
    cloud.assert_cleaned_up(created=2)
    sweep.assert_each_run_done_once(workers=4)
