"""Dropout that obeys the law of rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core.context import Context
from pe_research.core.random import derive


def dropout(x: Float[Array, "Q ..."], rate: float, site: str, ctx: Context) -> Array:
    """Dropout keyed by slot, so that padding, query blocks and the KV cache change no mask."""
    if rate == 0:
        return x
    key = derive(ctx.example_key, f"dropout {site} {ctx.layer}")

    def kept(index: Array) -> Array:
        return jax.random.bernoulli(derive(key, index), 1 - rate, x.shape[1:])

    return jnp.where(jax.vmap(kept)(ctx.queries.index), x / (1 - rate), 0)
