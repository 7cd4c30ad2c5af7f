"""Edits to the package, made in this process."""

import shutil
import time
import uuid

import jax
import optax

from pe_research.identity import source
from pe_research.models import parts
from pe_research.workdir.store import Workdir


def edit(monkeypatch, part=None):
    """Gives the source another digest, and changes the numbers of `part` if one is named."""
    monkeypatch.setattr(source, "_DIGEST", uuid.uuid4().hex)
    if part == "model":
        monkeypatch.setitem(parts._ACTIVATIONS, "relu", jax.nn.gelu)
    elif part == "update":
        adam = optax.scale_by_adam
        monkeypatch.setattr(optax, "scale_by_adam", lambda _, *others: adam(0.5, *others))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy_once_saved(workdir, copy, step):
    """A workdir as a kill would leave it, once the thread that saves has reached `step`."""
    deadline = time.monotonic() + 180
    while step not in [unit.step() for unit in Workdir.open(workdir).units()]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    shutil.copytree(workdir, copy, ignore=shutil.ignore_patterns("running.json", "*.partial"))
