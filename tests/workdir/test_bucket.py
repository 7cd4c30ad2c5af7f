"""A bucket that is busy, away, slow or of the wrong kind, through the client that users get."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from bucket import without_pauses

from pe_research.errors import StorageError, UsageError
from pe_research.workdir import lease
from pe_research.workdir.folder import Folder
from pe_research.workdir.records import File
from pe_research.workdir.store import Workdir

FOLDER = Folder.at("gs://bucket/out")


@pytest.fixture(autouse=True)
def _quick_retries(gcs, monkeypatch):
    without_pauses(monkeypatch)


def test_the_client_is_the_plain_one_under_the_default_settings_of_gcsfs(gcs):
    code = (
        "import gcsfs; from pe_research.workdir.folder import Folder\n"
        "folder = Folder.at('gs://bucket/out'); folder.write('file', b'x')\n"
        "with folder._client() as ours: print(gcsfs.GCSFileSystem.__name__, type(ours).__name__)"
    )
    environment = {k: v for k, v in os.environ.items() if "GCSFS_EXPERIMENTAL" not in k}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["ExtendedGcsFileSystem", "GCSFileSystem"]
    assert gcs.objects == {"out/file": b"x"}


def test_a_zonal_bucket_is_refused_before_any_write(gcs):
    gcs.location_type = "zone"
    with pytest.raises(UsageError, match=r"gs://bucket is a zonal .* Use a regional"):
        Workdir.open(FOLDER.location, may_be_new=True)
    assert not gcs.objects


def test_a_large_file_arrives_whole(gcs):
    pieces = [bytes([n]) * 2**20 for n in range(6)]  # Above 5 MB, the upload is a resumable one.
    FOLDER.write("a table.csv", iter(pieces))
    assert gcs.objects == {"out/a table.csv": b"".join(pieces)}


@pytest.mark.parametrize("before", [{}, {"out/config.json": b"an earlier config"}])
def test_of_ranks_that_start_together_only_one_writes(gcs, before):
    ranks, uploads = 12, []
    all_have_read = threading.Barrier(ranks)

    def together(method, path, body):
        if method == "POST":
            uploads.append(path)
            all_have_read.wait(60)

    gcs.objects |= before
    gcs.fault, gcs.most_writes = together, 1
    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(lambda _: FOLDER.update("config.json", b"new"), range(ranks)))
    assert gcs.objects == {"out/config.json": b"new"}
    FOLDER.update("config.json", b"new")
    assert len(uploads) == ranks  # None had to try again, and the late one sent nothing.


@pytest.mark.parametrize("theirs", [b"the same", b"other"])
def test_a_write_that_is_turned_down_counts_only_if_another_rank_made_it(gcs, theirs):
    def busy(method, path, body):
        if method == "POST":
            gcs.objects["out/unit.json"] = theirs
            return 429

    gcs.fault = busy
    if theirs == b"other":
        with pytest.raises(StorageError, match="429"):
            FOLDER.update("unit.json", b"the same")
    else:
        FOLDER.update("unit.json", b"the same")
    assert gcs.objects == {"out/unit.json": theirs}


@pytest.mark.parametrize(
    ("status", "may_pass"), [(429, True), (503, True), (401, False), (403, False)]
)
def test_only_a_failure_that_may_pass_is_a_storage_error(gcs, status, may_pass, caplog):
    gcs.fault = lambda *_: status
    for call in (
        lambda: FOLDER.read("file"),
        lambda: FOLDER.write("file", b""),
        lambda: FOLDER.update("file", b""),
        lambda: FOLDER.delete("file"),
        FOLDER.children,
        FOLDER.sizes,
    ):
        with pytest.raises(OSError, match="gs://bucket/out") as raised:
            call()
        assert isinstance(raised.value, StorageError) == may_pass and "\n" not in str(raised.value)
    with pytest.raises(StorageError if may_pass else UsageError):
        Workdir.open(FOLDER.location)
    assert "Traceback" not in caplog.text


def test_a_bucket_out_of_reach_is_a_storage_error(monkeypatch):
    with socket.socket() as deaf:  # Ours, but not listening.
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(StorageError, match="Cannot connect"):
            Workdir.open(FOLDER.location)


@pytest.mark.parametrize("is_offline", [True, False])
def test_a_token_that_cannot_be_renewed_may_pass_unless_the_login_has_expired(
    is_offline, monkeypatch
):
    from google.auth.exceptions import RefreshError, TransportError

    def refresh(request):
        raise RefreshError("no token") from (TransportError() if is_offline else None)

    with FOLDER._client() as client:
        expired = SimpleNamespace(valid=False, expiry=None, refresh=refresh)
        monkeypatch.setattr(client.credentials, "credentials", expired)
    with pytest.raises(OSError, match="Invalid Credentials") as raised:
        FOLDER.read("file")
    assert isinstance(raised.value, StorageError) == is_offline


def test_a_lease_in_a_bucket_outlasts_the_clients_retries(tmp_path):
    def is_live_after(folder, seconds):
        file = File(folder, "running.json")
        with lease.Lease(file, []):
            return lease.is_live(
                file.read() | {"machine": "another", "time": time.time() - seconds}
            )

    held_up = 5 + 36 + 60  # A heartbeat's pause, a read's six tries, and a write's lost reply.
    assert is_live_after(FOLDER, held_up) and not is_live_after(FOLDER, 121)
    assert not is_live_after(Folder.at(tmp_path), 21)
