"""Edits to the package, made in this process."""

import uuid

import jax
import optax

from pe_research.identity import source
from pe_research.models import parts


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
