"""The Cloud TPU launcher, against a stand-in for gcloud."""

import re
import shlex
import signal

import cloud_tpu
import fake_gcloud
import pytest
from fake_cloud import PLACE, WORKDIR
from launching import (
    AWKWARD,
    DEADLINE,
    RealSweep,
    records,
    write,
)

from pe_research.errors import UsageError
from pe_research.sweep import status as runs_in
from pe_research.workdir.store import Workdir
from pe_research.workers.provenance import revision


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
    monkeypatch.setattr("tpu_hosts.PATIENCE", 5)  # One host may meet all four faults.
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    status, printed = launch(
        "--accelerator-type=v4-16",
        setup="export TPU_VISIBLE_CHIPS=3,2,1,0 RANK1='143 69 0'",
        lives=[fake_gcloud.USUAL_LIFE],
        list=["", "fail"],
        scp=["fail"],
        ssh=["drop", "fail", "drop"],
    )
    assert status == 0
    cloud.assert_cleaned_up(created=1)
    started = records(tmp_path)
    assert list(started) == ["0-0", "1-0", "1-1", "1-2"]  # After a signal, and a busy bucket.
    assert sorted(re.findall(r"^\[(\d)\] rank \1 start (\d)$", printed, re.M)) == [
        tuple(name.split("-")) for name in started
    ]
    for name, record in started.items():
        assert record["argv"] == [
            "work",
            "--assignment=.launch/assignment.json",
            f"--rank={name[0]}",
        ]
        assert record["assignment"]["workdir"] == WORKDIR
        assert list(map(len, record["assignment"]["shares"])) == [1, 1]
        assert record["env"].items() >= {
            ("TPU_PROCESS_BOUNDS", "1,1,1"),
            ("TPU_CHIPS_PER_PROCESS_BOUNDS", "2,2,1"),
            ("TPU_VISIBLE_CHIPS", "3,2,1,0"),
            ("JAX_COMPILATION_CACHE_DIR", f"{WORKDIR}/tpu/compiled/{name[0]}"),
            ("JAX_ASKED", "tpu,cpu"),
            ("PE_RESEARCH_REVISION", revision()),
        }
    assert set(runs_in(WORKDIR).encoding) == {f"plugged(label={AWKWARD!r})"}
    assert "./snapshot[tpu,tokenizers,pretrained]" in (cloud.folder / "uv.log").read_text()


def test_a_dry_run_calls_nothing_and_prints_what_a_launch_calls(launch, cloud, gcs, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "0")
    status, printed = launch("--dry-run")
    with cloud.state() as state:
        assert status == 0 and not state["calls"] and not gcs.objects
    assert launch()[0] == 0
    for verb in ("create", "list", "ssh", "delete"):
        words = [re.sub("(?<=startup-script=).*/", "", word) for word in cloud.calls(verb)[0]]
        assert shlex.join(["gcloud", *words]) in printed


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
        ("--create-flag=--metadata=a=b,startup-script=c", "Put yours in --setup"),
        ("--create-flag=--reservation=mine", "Add --track=alpha"),
        ("--ssh-flag=--tunnel-through-iap", "Add --track=alpha"),
        ("--ssh-flag=--worker=all", "sets --worker itself"),
        ("--zone=elsewhere", "PERMISSION_DENIED"),
    ],
)
def test_a_mistake_costs_no_machine(launch, cloud, gcs, flag, message):
    status, printed = launch(flag)
    assert status == 2 and message in printed and not gcs.objects
    cloud.assert_cleaned_up(created=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "expected", "message", "created"),
    [
        ({"create": ["fail"]}, 1, "Cannot create", 1),
        ({"create": ["drop"]}, 1, "Cannot create", 1),
        ({"lives": [["FAILED"]] * 3}, 1, "There is no more capacity", 3),
        ({"lives": [["SUSPENDED by USER"]]}, 0, "Someone deleted", 1),  # The workdir decides.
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


def test_the_track_and_the_flags_reach_the_calls_that_take_them(launch, cloud):
    flags = ["--track=alpha", "--ssh-flag=--tunnel-through-iap", "--ssh-flag=--ssh-flag=-4"]
    flags += ["--ssh-flag=--scp-flag=-C", "--create-flag=--provisioning-model=flex-start"]
    assert launch(*flags, "--create-flag=--valid-until-time=2030-01-01T00:00:00Z")[0] == 0
    first = {verb: cloud.calls(verb)[0] for verb in ("create", "list", "scp", "ssh", "delete")}
    assert {words[0] for words in first.values()} == {"alpha"}
    assert {"--tunnel-through-iap", "--ssh-flag=-4"} <= set(first["ssh"])
    assert {"--tunnel-through-iap", "--scp-flag=-C"} <= set(first["scp"])
    assert "--provisioning-model=flex-start" in first["create"]


def test_data_outside_the_snapshot_needs_a_setup_script(launch, cloud, tmp_path):
    write(tmp_path, {"corpus.txt": " ".join(map(str, range(2000)))})
    text = [f"--config.task=text(path='{tmp_path}/corpus.txt')", "--config.model.kind=decoder"]
    status, printed = launch(*text, "--dry-run", setup=None)
    assert status == 2 and f"lacks {tmp_path}/corpus.txt. Give a --setup script" in printed
    status, printed = launch(*text, "--dry-run")
    assert status == 0 and f"must find for itself: '{tmp_path}/corpus.txt'" in printed


@pytest.mark.slow
def test_a_sweep_outlives_a_preemption(cloud, gcs, tmp_path):
    sweep = RealSweep(tmp_path, "gs://bucket/sweep")
    with sweep.launched("cloud_tpu.py", *PLACE, "--accelerator-type=v4-16", "--poll=1") as launcher:
        assert sweep.wait_until_held(2, launcher) == [10, 10]
        sweep.spoil_the_originals()
        Workdir.open(sweep.workdir).folder.write("tpu/compiled/0/old", b"")
        with cloud.state() as state:
            fake_gcloud.preempt(cloud.folder, state)
        sweep.release()
        assert launcher.wait(DEADLINE) == 0
    cloud.assert_cleaned_up(created=2)
    sweep.assert_each_run_done_once(workers=4)
    assert "sweep/report.html" in gcs.objects and "sweep/tpu/compiled/0/old" not in gcs.objects
