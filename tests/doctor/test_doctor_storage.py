"""`doctor`'s check of a workdir leaves it as it was, and fails when a fault is planted."""

import errno
import shutil

import pytest
from bucket import without_pauses
from editing import files
from manual import ROOT

from pe_research.doctor import storage
from pe_research.doctor.findings import attempt


def examined(location):
    return attempt(storage.check(location), location)


def test_a_new_folder_is_not_left_behind(tmp_path):
    assert not examined(tmp_path / "a/b").status and not examined(tmp_path).status
    assert tmp_path.is_dir() and not any(tmp_path.iterdir())


def test_a_workdir_is_left_as_it_was(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/formats/2/plugin/workdir", tmp_path / "workdir")
    before = files(workdir), sorted(workdir.rglob("*"))
    assert not examined(workdir).status
    assert (files(workdir), sorted(workdir.rglob("*"))) == before


def test_a_bucket_is_left_as_it_was(gcs):
    before = {"out/pe_research.json": b'{"format": 2}', "other": b"x"}
    gcs.objects |= before
    found = examined("gs://bucket/out")
    assert not found.status and found.text.startswith("bucket: write")
    assert gcs.objects == before and len(gcs.writes) == 3


def test_a_folder_that_a_sweep_would_refuse_is_refused(tmp_path):
    (tmp_path / "my diary").touch()
    found = examined(tmp_path)
    assert found.status == 2 and "Choose a new or empty folder" in found.text
    assert "diary" not in found.text and [path.name for path in tmp_path.iterdir()] == ["my diary"]


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("target", "fault", "said"),
    [
        ("os.fsync", full_disk, "No space left on device"),
        ("pathlib.Path.read_bytes", lambda _: b'{"format": 2}', "did not read back"),
        ("pe_research.workdir.folder.LocalFolder.children", lambda _: [], "was not listed"),
        ("pe_research.workdir.lease.is_live", lambda _: False, "Two workers held one lease"),
        ("pe_research.workdir.folder.LocalFolder.delete", lambda *_: None, "is still there"),
    ],
)
def test_a_faulty_disk_is_found(target, fault, said, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(target, fault)
        found = examined(tmp_path / "new")
    assert found.status == 1 and said in found.text and "Choose a folder" in found.text
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("method", "answer", "status"), [("GET", 403, 2), ("POST", 403, 1), ("GET", 503, 1)]
)
def test_a_bucket_that_refuses_is_found(method, answer, status, gcs, monkeypatch):
    without_pauses(monkeypatch)
    gcs.fault = lambda asked, *_: answer if asked == method else None
    found = examined("gs://bucket/classified")
    assert found.status == status and found.text.endswith("the role Storage Object User.")
    assert not any(word in found.text for word in ("classified", "gs://", "127.0.0.1"))
    assert not gcs.objects


def test_what_cannot_be_deleted_is_owned_up_to(gcs):
    gcs.fault = lambda method, *_: 403 if method == "DELETE" else None
    found = examined("gs://bucket/out")
    assert found.status == 1 and "doctor-" in found.text
    assert {name.split("/")[1] for name in gcs.objects} <= set(found.text.split())
