"""Layers initialised as in the randomized-encodings study."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, derive


def dense(inputs: int, outputs: int, dtype: str, name: str, bias: bool = True) -> nn.Dense:
    # Flax's default widens the distribution to make up for its truncation; the study does not.
    init = nn.initializers.truncated_normal(1 / math.sqrt(inputs))
    return nn.Dense(
        outputs, use_bias=bias, kernel_init=init, dtype=dtype, dot_general=_product, name=name
    )


def _product(x: Float[Array, "... I"], kernel: Float[Array, "I O"], *_: Any, **__: Any) -> Array:
    """`x @ kernel`, in the form whose gradient XLA gives to its fast CPU library in a loop."""
    return jnp.inner(x, kernel.T)


def layer_norm(dtype: str, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-5, dtype=dtype, name=name)


def dropout(x: Float[Array, "Q D"], rate: float, site: str, ctx: Context) -> Float[Array, "Q D"]:
    """Dropout keyed by slot, so that padding, query blocks and the cache change no mask."""
    if rate == 0:
        return x
    key = derive(ctx.example_key, f"dropout {site} {ctx.layer}")

    def kept(index: Array) -> Array:
        return jax.random.bernoulli(derive(key, index), 1 - rate, x.shape[1:])

    return jnp.where(jax.vmap(kept)(ctx.queries.index), x / (1 - rate), 0)
