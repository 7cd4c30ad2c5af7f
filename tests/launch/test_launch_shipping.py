"""What every launcher checks and ships."""

import io
import shutil
import subprocess
import zipfile

import pytest
import shipping
from editing import edit
from launching import ENCODING, awkward_sweep, probe_fork, write

from pe_research.errors import StorageError, UsageError
from pe_research.sweep import status


@pytest.fixture
def fork(tmp_path, monkeypatch):
    return probe_fork(tmp_path, monkeypatch)


def test_the_snapshot_is_the_fork_as_it_is_now(fork, tmp_path):
    write(fork, {"jax.py": "edited", "new\nfile": "new", "out/ignored": ""})
    write(fork, {"results/pe_research.json": '{"format": 1}'})
    (fork / "requirements.txt").unlink()
    shipment = shipping.prepare(awkward_sweep(tmp_path, "fork/results"))
    archive = zipfile.ZipFile(io.BytesIO(shipment.archive()))
    assert (archive.read("jax.py"), archive.read("new\nfile")) == (b"edited", b"new")
    tops = {name.split("/")[0] for name in archive.namelist()}
    assert "pe_research" in tops and not tops & {".git", "out", "results", "requirements.txt"}


def test_hidden_files_and_links_to_what_stays_are_left_behind(fork, tmp_path):
    secrets = [".env", "deep/.aws/credentials", "out/ignored", "../outside", "../folder/file"]
    write(fork, dict.fromkeys(secrets, "secret"))
    links = {"a": "../outside", "b": ".env", "c": "out/ignored", "d": "../folder", "e": "jax.py"}
    (fork / "tracked").symlink_to("../outside")
    subprocess.run(["git", "add", "tracked"], cwd=fork, check=True)
    for name, target in links.items():
        (fork / name).symlink_to(target)
    write(fork, {"new.py": "new"})
    shipment = shipping.prepare(["--config=quickstart", "--workdir=w"])
    assert b"secret" not in shipment.files.values() and ".gitignore" in shipment.files
    assert shipment.summary(1).splitlines()[2:] == [
        "Untracked files that go: 'e', 'new.py'.",
        "Left behind: '.env', 'a', 'b', 'c', 'd', 'deep/.aws/credentials', 'tracked'.",
    ]


def test_a_config_needs_nothing_that_stays_behind(fork, tmp_path, monkeypatch):
    source = "import os\ndef get_config(): return {'sweep': {'seed': range(int(os.environ['N']))}}"
    write(tmp_path, {"config.py": source})
    monkeypatch.setenv("N", "40")
    shipment = shipping.prepare(["--config=config.py", "--workdir=w", "--config.train.steps=5"])
    assert shipment.units == 2 and not (tmp_path / "w").exists()
    assert [len(share) for share in shipment.assign(None).shares] == [1, 1]
    runs = status("w")
    assert list(zip(runs.seed, runs["train.steps"], strict=True)) == [(n, 5) for n in range(40)]


def test_plugins_of_one_name_are_both_shipped(fork, tmp_path):
    sources = {f"{name}/mine.py": ENCODING.format(name) for name in ("one", "two")}
    write(tmp_path, sources)
    plugins = [f"--plugin={path}" for path in sources]
    shipment = shipping.prepare(["--config=quickstart", "--workdir=w", *plugins])
    unit, *_ = shipment.assign(1).units()
    kept = unit.workdir.read_plugins(unit.request["plugins"])
    assert [source.decode() for source in kept.values()] == list(sources.values())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--rank=0", "launcher sets --rank"),
        ("--workers=0", "1 or more"),
        ("--plugin=missing.py", "Cannot read the plug-in"),
        ("--workdir=fork", "not a workdir"),
    ],
)
def test_mistakes_are_found_here(fork, flag, message):
    with pytest.raises(UsageError, match=message):
        shipping.prepare(["--config=quickstart", "--workdir=w", flag])


def test_changed_code_is_refused_before_any_machine_is_paid_for(fork, tmp_path, monkeypatch):
    shutil.copytree(shipping.LAUNCH.parent / "tests/formats/1/sequences/workdir", tmp_path / "w")
    edit(monkeypatch, "model")
    arguments = ["--config=w/config.json", "--workdir=w"]
    with pytest.raises(UsageError, match="--keep-changed"):
        shipping.prepare(arguments)
    shipping.prepare([*arguments, "--keep-changed"]).assign(1)
    shipping.prepare(arguments)  # The choice is recorded, so no worker has to be told.


def test_a_fork_that_cannot_be_shipped_is_refused(fork, monkeypatch):
    arguments = ["--config=quickstart", "--workdir=w"]
    with (fork / "corpus.bin").open("w") as file:
        file.truncate(101_000_000)
    with pytest.raises(UsageError, match=r"largest file is corpus\.bin"):
        shipping.prepare(arguments)
    shutil.rmtree(fork / ".git")
    with pytest.raises(UsageError, match="git init"):
        shipping.prepare(arguments)
    monkeypatch.setattr("shipping.LAUNCH", fork / "launch")
    with pytest.raises(UsageError, match="would check the code in"):
        shipping.prepare(arguments)


@pytest.mark.usefixtures("no_figures")
def test_the_conclusion_is_a_failure_until_the_workdir_has_every_run(fork, tmp_path, capsys):
    shipment = shipping.prepare(["--config=quickstart", "--workdir=w"])
    assert shipment.conclude(shipment.assign(1)) == 1 and "0 of 12 runs" in capsys.readouterr().err
    assert (tmp_path / "w/report.html").exists()


def test_a_bucket_that_is_away_has_its_own_status(capsys):
    def main(_):
        raise StorageError("gs://bucket did not answer.")

    assert shipping.exit_status(main, []) == 69 and "did not answer" in capsys.readouterr().err
