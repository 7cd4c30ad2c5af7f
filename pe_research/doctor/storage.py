"""Does in a scratch folder of a workdir all that a sweep does to its files, and removes it."""

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from pe_research.doctor.findings import Check, Fault
from pe_research.errors import UsageError
from pe_research.workdir.folder import Folder, LocalFolder
from pe_research.workdir.lease import Lease, Taken
from pe_research.workdir.records import Beat, File
from pe_research.workdir.store import Workdir

_BYTES = 10**6
_FOR_A_FOLDER = "Choose a folder that you may write in, on a disk with free space."
_FOR_A_BUCKET = (
    "A bucket needs the network, and an application-default login that has the role Storage Object "
    "User."
)


def check(location: str | Path) -> Check:
    remedy = _FOR_A_BUCKET if _is_bucket(location) else _FOR_A_FOLDER
    return Check("workdir", functools.partial(_exercise, location), remedy)


def _is_bucket(location: str | Path) -> bool:
    return str(location).startswith("gs://")


def _exercise(location: str | Path) -> str:
    try:
        folder, contents = Workdir.open(location, may_be_new=True).folder, os.urandom(_BYTES)
    except UsageError as error:
        if _is_bucket(location):
            raise UsageError(f"{error} {_FOR_A_BUCKET}") from None
        raise
    with _scratch(folder) as scratch:
        start = time.monotonic()
        scratch.write("inner/file", contents)
        seconds = time.monotonic() - start
        scratch.update("record", b"{}")  # In a bucket, this is a conditional write.
        if (scratch.read("inner/file"), scratch.read("record")) != (contents, b"{}"):
            raise Fault("A file did not read back as it was written.")
        sizes = {"inner/file": _BYTES, "record": 2}
        if scratch.children() != ["inner", "record"] or scratch.sizes() != sizes:
            raise Fault("A new file was not listed as it was written.")
        _require_exclusive(File[Beat](scratch, "lease.json"))
        for name in sizes:
            scratch.delete(name)
        if scratch.sizes():
            raise Fault("A deleted file is still there.")
    kind = "bucket" if _is_bucket(location) else "local folder"
    return f"{kind}: write, read, list, lease and delete work; 1 MB took {seconds * 1e3:,.0f} ms"


def _require_exclusive(file: File[Beat]) -> None:
    with Lease(file, []), contextlib.suppress(Taken), Lease(file, []):
        raise Fault("Two workers held one lease at once.")


@contextlib.contextmanager
def _scratch(workdir: Folder) -> Iterator[Folder]:
    """The folders that had to be made for it go too, unless something else is in them by then."""
    path, scratch = Path(workdir.location), workdir / f"doctor-{uuid.uuid4().hex}"
    on_disk = [path, *path.parents] if isinstance(workdir, LocalFolder) else []
    made = [folder for folder in on_disk if not folder.exists()]
    try:
        yield scratch
    finally:
        _remove(scratch)
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _remove(scratch: Folder) -> None:
    left = {}
    try:
        left = scratch.sizes()
        scratch.clear()
    except OSError:
        if left:  # Or else the error that came first says it all.
            name = scratch.location.rpartition("/")[2]
            raise Fault(f"Files cannot be deleted. Remove {name} from the workdir.") from None
