"""The Slurm launcher: its job script alone, and then on a real one-node cluster."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import shipping
import slurm
from launching import (
    AWKWARD,
    DEADLINE,
    RealSweep,
    awkward_sweep,
    kill_tree,
    probe_fork,
    program,
    records,
    wait_for,
    write,
)
from needs import require

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
MessageTimeout=60
MinJobAge=3600
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=localhost PriorityTier=1 Default=YES
PartitionName=high Nodes=localhost PriorityTier=2
"""
# Where 127.0.0.1 is the only address, Slurm's name look-ups fail.
DAEMONS = """
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile=munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
  --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D &
slurmd -D &
touch started
wait
"""


@pytest.fixture
def submit(tmp_path, monkeypatch, capsys):
    """Launches a fork that trains nothing. Returns the exit status, output and sbatch's words."""
    probe_fork(tmp_path, monkeypatch)
    program(tmp_path / "bin", "sbatch", r'printf "%s\0" "$@" >sbatch; echo "7;cluster"')
    program(tmp_path / "bin", "scontrol", 'echo scontrol "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")

    def submit(*flags):
        arguments = ["--tasks=2", *awkward_sweep(tmp_path, AWKWARD), *flags]
        status, words = shipping.exit_status(slurm.main, arguments), tmp_path / "sbatch"
        words = words.read_text().split("\0")[:-1] if words.exists() else None
        return status, capsys.readouterr(), words

    return submit


@pytest.mark.parametrize(
    ("ending", "sent", "restarts", "expected", "requeued"),
    [
        ("0", None, 0, 0, False),
        ("1", None, 0, 1, False),
        ("2", None, 0, 2, False),
        ("69", None, 0, 69, True),
        ("69", None, 100, 69, False),
        ("hang", signal.SIGUSR1, 0, 138, True),
        ("hang", signal.SIGUSR1, 100, 138, False),
        ("finish", signal.SIGUSR1, 0, 0, False),
        ("hang", signal.SIGTERM, 0, 143, False),
    ],
)
def test_what_requeues(submit, tmp_path, ending, sent, restarts, expected, requeued):
    _, printed, words = submit()
    assert printed.out == "7\n"
    (folder,) = tmp_path.glob("fork/out/slurm/*")
    task = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    task |= {"SLURM_RESTART_COUNT": str(restarts), "RANK1": ending}
    command = ["bash", *words[words.index("--parsable") + 1 :]]
    job = subprocess.Popen(command, cwd=folder, env=os.environ | task, stdout=subprocess.PIPE)
    if sent:
        wait_for(lambda: records(tmp_path), job)
        job.send_signal(sent)
    log = job.communicate(timeout=DEADLINE)[0].decode()
    assert job.returncode == expected and ("saved" in log) == bool(sent)
    assert log.endswith("\nscontrol requeue 7_1\n") if requeued else "scontrol" not in log
    record = records(tmp_path)["1-0"]
    assert record["argv"] == ["work", "--assignment=.launch/assignment.json", "--rank=1"]
    assert record["assignment"]["workdir"] == str(tmp_path / AWKWARD)
    assert record["assignment"]["last_reports"]


def test_a_dry_run_writes_nothing_and_prints_what_a_launch_submits(submit, tmp_path):
    status, printed, words = submit("--dry-run", f"--sbatch=--comment={AWKWARD}")
    assert (status, words) == (0, None) and not (tmp_path / "fork/out").exists()
    assert not (tmp_path / AWKWARD).exists()
    _, _, words = submit(f"--sbatch=--comment={AWKWARD}")
    (folder,) = tmp_path.glob("fork/out/slurm/*")
    shown = printed.out.partition("\n\n# ")[0].replace("SNAPSHOT", folder.name)
    assert shlex.split(shown) == ["sbatch", *words]
    assert printed.out.endswith((tmp_path / "fork/launch/slurm_job.sh").read_text())


def test_an_edit_makes_a_new_snapshot_and_leaves_the_old_one(submit, tmp_path):
    for text in ("first", "second", "second"):
        write(tmp_path, {"fork/edited": text})
        assert submit("--stage=fork/not_ignored")[0] == 0
    copies = tmp_path.glob("fork/not_ignored/**/edited")
    assert sorted(path.read_text() for path in copies) == ["first", "second"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.stpes=1", "Did you mean"),
        ("--sbatch=--array=0-9", "sets --array itself"),
        ("--sbatch=--partition gpu", "--NAME=VALUE"),
        (f"--stage={AWKWARD}/stage", "inside the workdir"),
        ("--stage=a\\b", "backslash"),
    ],
)
def test_a_mistake_submits_nothing(submit, tmp_path, flag, message):
    status, printed, words = submit(flag)
    assert (status, words) == (2, None) and message in printed.err
    assert not (tmp_path / AWKWARD).exists()


@contextlib.contextmanager
def cluster():
    """Yields the words that run a command inside the cluster's namespaces.

    Their network is a loopback of its own, and no process in them outlives the first.
    """
    programs = ["slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip"]
    require(all(map(shutil.which, programs)), "Needs slurmctld, slurmd, slurm-client, iproute2.")
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    require(subprocess.call([*unshare, "true"]) == 0, "Needs root, to make namespaces.")
    with tempfile.TemporaryDirectory() as name:  # A socket's path must be short.
        folder = Path(name)
        write(folder, {"slurm.conf": SLURM_CONF.format(folder)})
        settings = ["env", f"SLURM_CONF={folder}/slurm.conf"]
        with subprocess.Popen([*unshare, *settings, "bash", "-ec", DAEMONS], cwd=folder) as daemons:
            try:
                wait_for((folder / "started").exists, daemons)
                (first,) = psutil.Process(daemons.pid).children()
                inside = ["nsenter", f"--target={first.pid}", "--net", "--uts", *settings]
                wait_for(lambda: "idle" in ask(inside, "sinfo"), daemons)
                yield inside
            finally:
                kill_tree(daemons.pid)


def ask(inside, *words):
    return subprocess.run([*inside, *words], stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_a_sweep_outlives_a_preemption_and_a_time_limit(tmp_path):
    sweep = RealSweep(tmp_path, tmp_path / "results" / AWKWARD)
    stage = tmp_path / "stage" / AWKWARD
    with cluster() as inside:

        def tasks(state):
            flags = ["--array", "--noheader", "--format=%i", "--name=pe-research"]
            return sorted(ask(inside, "squeue", *flags, f"--states={state}").split())

        def hurry():
            """A requeued task would wait for two minutes."""
            time.sleep(2)  # In the second of its requeueing, its credential is still revoked.
            for task in tasks("PENDING"):
                ask(inside, "scontrol", "update", f"JobId={task}", "StartTime=now")

        flags = ["--tasks=2", f"--stage={stage}", "--sbatch=--hold", "--workers=1"]
        with sweep.launched("slurm.py", *flags, prefix=inside) as launcher:
            assert launcher.wait(DEADLINE) == 0
        sweep.spoil_the_originals()
        ask(inside, "scontrol", "release", "1")

        assert sweep.wait_until_held(2) == [10, 10]
        urgent = ["--partition=high", "--ntasks=2", "--output=/dev/null", "--wrap=true"]
        ask(inside, "sbatch", *urgent)
        wait_for(lambda: tasks("PENDING") == ["1_0", "1_1"])
        assert min(sweep.saved_steps()) > 10  # Both saved on the signal.

        wait_for(lambda: hurry() or tasks("RUNNING") == ["1_0", "1_1"])
        held_at = sweep.wait_until_held(4)
        # The last task's own id is that of the array, so this is the one that could requeue both.
        ask(inside, "scancel", "--batch", "--signal=USR1", "1_1")
        wait_for(lambda: tasks("PENDING") == ["1_1"])
        assert sweep.saved_steps() > held_at
        sweep.release()
        wait_for(lambda: hurry() or tasks("COMPLETED") == ["1_0", "1_1"])
        for task, restarts in [("1_0", 1), ("1_1", 2)]:
            assert f"Restarts={restarts}" in ask(inside, "scontrol", "show", "job", task)
    log = next(stage.glob("*/worker-1.log")).read_text()
    assert "DUE TO PREEMPTION" in log and log.count("Stopped") == 2
    sweep.assert_each_run_done_once(workers=5)
