"""A TPU slice through expired logins and maintenance, against a stand-in for gcloud."""

import os
import re
import signal
import time

import fake_gcloud
import pytest
from launching import program, records, wait_for

pytestmark = pytest.mark.slow
GUARDED = "until [[ -e $marks.guarded ]]; do sleep 0.1; done"  # A real host installs meanwhile.


# Logins.


@pytest.mark.parametrize("verb", ["ssh", "delete"])
def test_the_launcher_waits_out_an_expired_login(launch, cloud, verb):
    status, printed = launch("--poll=0.001", **{verb: ["expire"]})
    assert status == 0 and printed.count("run `gcloud auth login --update-adc`") == 1
    cloud.assert_cleaned_up(created=1)


@pytest.mark.parametrize("account", ["me@example.com", "me@project.iam.gserviceaccount.com"])
def test_only_a_user_is_warned_that_logins_expire(launch, cloud, account):
    cloud.change(account=account)
    status, printed = launch(setup=GUARDED)
    expected = [f"gcloud is logged in as {account}"] if "example" in account else []
    assert status == 0 and re.findall("Warning: (.*?),", printed) == expected


def test_only_ctrl_c_after_a_failed_deletion_leaves_the_slice(launch, cloud):
    status, printed = launch(delete=["fail"])
    assert status == 0 and "Ctrl-C now leaves it" in printed
    cloud.assert_cleaned_up(created=1)
    status, printed = launch(delete=["expire", "SIGTERM", "SIGINT"])
    assert status == 1 and len(cloud.calls("delete")) == 2 + 3
    (command,) = re.findall(r"MAY STILL COST MONEY. Run:\n(.*)", printed)
    cloud.change(expired=0)
    assert os.system(command) == 0
    cloud.assert_cleaned_up(created=2)


def test_a_request_expires_in_the_queue_and_is_made_again(launch, cloud, monkeypatch):
    assert "--valid-until-duration=86400s" in launch("--dry-run")[1]
    monkeypatch.setattr("cloud_tpu._QUEUE_SECONDS", 0)
    assert launch(lives=[["FAILED"]] * 3 + [["ACTIVE"]])[0] == 0
    cloud.assert_cleaned_up(created=4)


# The hosts' own deletion.


def test_a_slice_that_is_granted_to_nobody_deletes_itself(launch, cloud, monkeypatch):
    monkeypatch.setattr("cloud_tpu._ABANDONED_SECONDS", 1)
    monkeypatch.setattr("shipping.Shipment.conclude", lambda self, assignment: 1)
    status, printed = launch(lives=[fake_gcloud.USUAL_LIFE], list=["", "abandon"])
    assert status == 1 and "its hosts did" in printed and not cloud.calls("ssh")
    cloud.assert_cleaned_up(created=1)


def test_a_host_that_cannot_delete_its_slice_says_so(launch, cloud):
    cloud.change(denied=["describe"])
    status, printed = launch(setup='until grep -q DENIED "$marks.log"; do sleep 0.1; done')
    assert status == 0 and re.search("cannot delete its slice.*\n.*PERMISSION_DENIED", printed)


class Clock:
    """The time as the hosts' startup scripts see it. They sleep until it is set."""

    def __init__(self, cloud, now):
        self.cloud, self.file, programs = cloud, cloud.folder / "clock", cloud.folder / "bin"
        self.file.write_text(str(now))
        real_sleep = (programs / "sleep").resolve()
        nap = f": >asleep; while [[ -e asleep ]]; do {real_sleep} 0.1; done"
        for name, script in {"sleep": nap, "date": 'echo "$(<"$FAKE_CLOUD/clock")"'}.items():
            (programs / name).unlink()
            program(programs, name, script)

    def slice_lasts_until(self, now):
        """Lets each host take one look, the last first."""
        marks = sorted(home / "asleep" for home in self.cloud.folder.glob("hosts/*/*"))
        wait_for(lambda: all(mark.exists() for mark in marks))
        self.file.write_text(str(now))
        for mark in reversed(marks):
            mark.unlink(missing_ok=True)
            wait_for(lambda mark=mark: mark.exists() or not mark.parent.exists())
        with self.cloud.state() as state:
            return bool(fake_gcloud.ours(state))


def test_a_visit_to_any_host_keeps_the_slice_for_an_hour(launch, cloud, monkeypatch):
    now = int(time.time())
    clock = Clock(cloud, now - 3500)

    def away(resource, hosts, _):
        assert clock.slice_lasts_until(now)
        wait_for(lambda: hosts[1].visit(resource) or hosts[1].status == 0)
        visited = int(time.time())
        assert clock.slice_lasts_until(now + 3500)
        assert not clock.slice_lasts_until(visited + 3700)
        return 0

    monkeypatch.setattr("tpu_hosts.supervise", away)
    assert launch("--accelerator-type=v4-16")[0] == 0
    cloud.assert_cleaned_up(created=1)


def test_a_worker_on_any_host_keeps_the_slice(launch, cloud, tmp_path, monkeypatch):
    now = int(time.time())
    clock = Clock(cloud, now)

    def away(resource, hosts, _):
        hosts[1].visit(resource)
        wait_for(lambda: records(tmp_path))
        assert clock.slice_lasts_until(now + 10_000) and clock.slice_lasts_until(now + 12_000)
        cloud.change(denied=["cat"])  # For over an hour, host 0 hears nothing of host 1.
        assert clock.slice_lasts_until(now + 16_000)
        cloud.change(denied=[])
        os.kill(records(tmp_path)["1-0"]["pid"], signal.SIGTERM)
        (home,) = cloud.folder.glob("hosts/*/1")
        assert os.system(f"flock '{home}/tmp/pe-research.lock' true") == 0
        assert clock.slice_lasts_until(now + 19_500)
        assert not clock.slice_lasts_until(now + 19_700)
        return 0

    monkeypatch.setattr("tpu_hosts.supervise", away)
    assert launch("--accelerator-type=v4-16", setup="export RANK1=finish")[0] == 0
    cloud.assert_cleaned_up(created=1)


def test_a_sign_that_cannot_be_read_keeps_the_slice_for_half_a_day(launch, cloud, monkeypatch):
    clock = Clock(cloud, now := int(time.time()))
    cloud.change(denied=["cat"])

    def away(*_):
        assert clock.slice_lasts_until(now + 43_000) and not clock.slice_lasts_until(now + 43_400)
        return 0

    monkeypatch.setattr("tpu_hosts.supervise", away)
    assert launch()[0] == 0


def test_a_setup_that_fails_in_an_outage_is_tried_again(launch, cloud, tmp_path):
    second_fails = "export RANK0='69 0'; echo >>tries; [[ $(wc -l <tries) != 2 ]]"
    status, printed = launch(setup=second_fails)
    assert status == 0 and "The --setup script failed." in printed
    assert list(records(tmp_path)) == ["0-0", "0-1"]


def test_a_host_that_has_ended_is_still_visited(launch, cloud):
    wait = 'until grep -q "$seen" "$FAKE_CLOUD/state.json"; do sleep 0.1; done'
    seen = "seen='\\(tpu_host.sh [1-9][0-9]* 0 .*\\)\\{4\\}'"  # Visits after it has logged.
    assert launch("--accelerator-type=v4-16", setup=f"{seen}; ((rank == 0)) || {wait}")[0] == 0


# Maintenance.


@pytest.mark.parametrize(
    ("outage", "message", "created"),
    [
        ("repair", "waits for the repair", 1),  # It lasts longer than the launcher's patience.
        ("wipe", "has a new disk", 1),
        ("die", "is READY and TIMEOUT, but host 0 missed 3 visits", 2),
    ],
)
def test_a_sweep_outlives_maintenance(launch, cloud, outage, message, created):
    # The first worker never ends.
    setup = 'echo Set up.; grep -q \'"ssh": \\[\\]\' "$FAKE_CLOUD/state.json" || sleep 400'
    status, printed = launch(setup=setup, ssh=[""] * 5 + [outage])
    assert status == 0 and message in printed and "firewall" not in printed
    assert "[0] Set up.\n" in printed.partition(message)[2]  # The new log, from its start.
    cloud.assert_cleaned_up(created)


def test_a_slice_that_is_never_repaired_is_replaced(launch, cloud, monkeypatch):
    monkeypatch.setattr("tpu_hosts._REPAIR_SECONDS", 0)
    status, printed = launch(scp=["stuck"])
    assert status == 0 and "TERMINATED and UNHEALTHY_MAINTENANCE" in printed
    cloud.assert_cleaned_up(created=2)


def test_a_worker_that_a_repair_breaks_is_not_believed(launch, cloud):
    status, printed = launch(setup="exit 2", describe=["repair", "repair", "repair"])
    assert status == 1 and "3 slices in a row have failed" in printed
    cloud.assert_cleaned_up(created=3)


def test_a_stopped_node_is_not_blamed_on_the_firewall(launch, cloud):
    status, printed = launch(scp=["stop"])
    assert status == 0 and "is STOPPED" in printed and "firewall" not in printed
    cloud.assert_cleaned_up(created=2)
