"""ViTAR's adaptive token merger, which takes any larger grid down to a target with one block.

A pass reduces a side of n to max(ceil(n/2), target), so that a cell holds 1, 2 or 4 tokens. With m
their mean, the cell becomes y = m + Attention(m; its tokens), and then y + MLP(y). Passes share
their parameters, and repeat until the target is reached.

Our choices: cells of one token are spread evenly among those of two; each sublayer reads through a
norm without parameters; the MLP is 4D wide, with GELU; a side below the target stays as it is; and
there is always one pass, so that the model never meets tokens that have had none.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pe_research.core import Params, derive


def init_merger(key: PRNGKeyArray, width: int) -> Params:
    shapes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    return {
        name: jax.random.normal(derive(key, name), shape) / math.sqrt(shape[0])
        for name, shape in shapes.items()
    } | {"up_bias": jnp.zeros(4 * width), "down_bias": jnp.zeros(width)}


def cells_along(
    side: int, target: int
) -> tuple[Int[np.ndarray, "cells 2"], Bool[np.ndarray, "cells 2"]]:
    """For one pass, the two tokens that each cell may hold, and whether it holds them."""
    count = max(math.ceil(side / 2), min(side, target))
    edges = np.arange(count + 1) * side // count
    tokens = edges[:-1, None] + np.arange(2)
    return tokens.clip(max=side - 1), tokens < edges[1:, None]


def merge(
    params: Params, x: Float[Array, "rows columns D"], target: tuple[int, ...], heads: int
) -> Float[Array, "fewer_rows fewer_columns D"]:
    (rows, has_row), (columns, has_column) = map(cells_along, x.shape[:2], target)
    grid, width = (len(rows), len(columns)), x.shape[-1]
    tokens = x[rows[:, None, :, None], columns[:, None]].reshape(-1, 4, width)
    held = (has_row[:, None, :, None] & has_column[:, None]).reshape(-1, 4, 1)

    def projected(name: str, h: Array) -> Array:
        return (jax.nn.standardize(h) @ params[name]).reshape(*h.shape[:-1], heads, -1)

    y = tokens.mean(1, where=held)
    logits = jnp.einsum("nhd,nkhd->nkh", projected("query", y), projected("key", tokens))
    weights = jax.nn.softmax(logits / math.sqrt(width // heads), axis=1, where=held)
    seen = jnp.einsum("nkh,nkhd->nhd", weights, projected("value", tokens))
    y += seen.reshape(y.shape) @ params["out"]
    hidden = jax.nn.gelu(jax.nn.standardize(y) @ params["up"] + params["up_bias"])
    y = (y + hidden @ params["down"] + params["down_bias"]).reshape(*grid, width)
    return merge(params, y, target, heads) if np.greater(grid, target).any() else y
