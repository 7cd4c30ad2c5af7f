"""Contexts for hand-made mixed sequences and graphs."""

import jax.numpy as jnp
import numpy as np

from pe_research.core import Context, Dims, make_key
from pe_research.encodings.multimodal.segments import TAGS


def text(length):
    return {"kind": "text", "length": length}


def clip(*grid):
    return {"kind": "video", "grid": list(grid)}


def mixed_context(segments, heads=4, head_width=16, **fields):
    records = []
    for segment in segments:
        if segment["kind"] == "text":
            records += [(0,) * 6] * segment["length"]
        else:
            grid = segment.get("grid") or [1, 1, segment["length"]]
            records += [(*cell, *grid) for cell in np.ndindex(*grid)]
    dims = Dims(width=heads * head_width, heads=heads, causal=True)
    ctx = Context.at(np.arange(len(records)), dims, **{"key": make_key(0), "layer": 0} | fields)
    return ctx.with_keys(tags=dict(zip(TAGS, jnp.array(records).T, strict=True)))


def graph_context(edges, padding=0, seed=0):
    size = len(edges) + padding
    ctx = Context.at(np.arange(size), Dims(width=16, heads=2), key=make_key(seed), layer=0)
    tags = {"edges": jnp.pad(jnp.asarray(edges), (0, padding), constant_values=1)}
    return ctx.with_keys(tags=tags, valid=jnp.arange(size) < len(edges))
