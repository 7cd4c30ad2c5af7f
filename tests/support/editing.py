"""Edits to the package, made in this process."""

import uuid

import jax
import optax

from pe_research.identity import source

_EDITS = {
    "model": ("flax.linen.relu", jax.nn.gelu),
    "update": ("optax.adam", lambda rate, *betas, adam=optax.adam: adam(rate, 0.5, betas[1])),
}


def edit(monkeypatch, part=None):
    """Gives the source another digest, and changes the numbers of `part` if one is named."""
    monkeypatch.setattr(source, "_DIGEST", uuid.uuid4().hex)
    if part:
        monkeypatch.setattr(*_EDITS[part])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
