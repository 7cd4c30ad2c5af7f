"""A local folder and a bucket behave alike."""

import errno
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from pe_research.errors import UsageError
from pe_research.workdir.checkpoints import Checkpoint, Checkpoints
from pe_research.workdir.folder import Folder
from pe_research.workdir.store import Workdir


@pytest.fixture(params=["local", "bucket"])
def folder(request, tmp_path):
    if request.param == "local":
        return Folder.at(tmp_path / "a b [1]*")
    request.getfixturevalue("gcs")
    return Folder.at("gs://bucket/a b [1]*/")


def test_files_are_written_listed_and_deleted(folder):
    assert (folder.read("x"), folder.children(), folder.sizes()) == (None, [], {})
    names = [f"deep/er/{n:02}" for n in range(30)]  # More than a page of a listing.
    list(folder.each(lambda name: folder.write(name, b"\n"), names))
    folder.write("deep.csv", iter([b"a,", b"b\n"]))
    assert folder.read("deep.csv") == b"a,b\n" and folder.children() == ["deep", "deep.csv"]
    assert folder.sizes() == {"deep.csv": 4} | dict.fromkeys(names, 1)
    (folder / "deep").clear()
    folder.delete("absent")
    assert folder.sizes() == {"deep.csv": 4} and (folder / "deep").children() == []


def test_a_write_that_fails_leaves_the_old_contents_and_nothing_else(folder, tmp_path):
    def filling_the_disk():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    folder.write("file", b"old")
    with pytest.raises(OSError, match="No space left"):
        folder.write("file", filling_the_disk())
    assert folder.read("file") == b"old" and not list(tmp_path.rglob("*.partial"))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(folder):
    checkpoints, like = Checkpoints(folder), {"table": np.zeros((2, 300))}
    for step in (8, 9, 10):
        checkpoints.save(
            Checkpoint(step, {"table": like["table"] + step}, {"a.json": b"%d" % step})
        )
    assert folder.children() == ["10.zip", "9.zip"] and checkpoints.latest(like).step == 10
    whole = folder.read("10.zip")
    for damaged in (b"", whole[:-1], whole[: len(whole) // 2], whole.replace(b"table", b"cable")):
        folder.write("10.zip", damaged)
        step, arrays, records = checkpoints.latest(like)
        assert (step, arrays["table"].mean(), records) == (9, 9, {"a.json": b"9"})
    with pytest.raises(ValueError, match=r"\(2, 300\).*\(2, 4\)"):
        checkpoints.latest({"table": np.ones((2, 4))})


def test_a_bucket_is_checked_like_a_folder(gcs):
    gcs.objects |= {"made in the console/": b"", "papers/thesis.tex": b"", "new2/file": b""}
    for name in ("made in the console", "new"):
        Workdir.open(f"gs://bucket/{name}", may_be_new=True)
    with pytest.raises(UsageError, match=r"such as thesis\.tex"):
        Workdir.open("gs://bucket/papers", may_be_new=True)
    with pytest.raises(UsageError, match="no bucket for gs://absent"):
        Workdir.open("gs://absent/out", may_be_new=True)


@pytest.mark.parametrize("location", ["", "s3://bucket/out", "gs://", Path("gs://bucket/out")])
def test_other_locations_are_refused(location):
    with pytest.raises(UsageError, match="gs://BUCKET/PATH"):
        Folder.at(location)


def test_arrays_with_no_entries_are_saved_too(tmp_path):
    arrays = {"none": np.zeros((2, 0, 3), jnp.bfloat16), "some": np.arange(4.0)}
    checkpoints = Checkpoints(Folder.at(tmp_path))
    checkpoints.save(Checkpoint(1, arrays, {}))
    found = checkpoints.latest(arrays).arrays
    assert (found["none"].shape, found["none"].dtype) == ((2, 0, 3), jnp.bfloat16)
    assert found["some"].tolist() == [0, 1, 2, 3]
