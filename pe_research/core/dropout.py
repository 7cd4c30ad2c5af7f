"""Dropout that obeys the law of rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pe_research.core.context import Context
from pe_research.core.random import derive


def dropout(x: Float[Array, "Q ..."], rate: float, site: str, ctx: Context) -> Array:
    """Dropout keyed by slot, so that padding, query blocks and the KV cache change no mask."""
    if rate == 0:
        return x
    return jnp.where(survivors(x.shape[1:], rate, site, ctx), x / (1 - rate), 0)


def survivors(row: tuple[int, ...], rate: float, site: str, ctx: Context) -> Bool[Array, "Q ..."]:
    key = derive(ctx.example_key, f"dropout {site} {ctx.layer}")
    draw = jax.vmap(lambda index: jax.random.bernoulli(derive(key, index), 1 - rate, row))
    return draw(ctx.queries.index)
