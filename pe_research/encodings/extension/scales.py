"""Sizes and scales that follow the model's depth, its training length or the present length."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Dims, Encoding, Setup, UsageError


def stretch(ctx: Context) -> Float[Array, ""]:
    """max(1, n / L). n is the final length, so every step of decoding has the same value."""
    return jnp.maximum(ctx.final_length / ctx.dims.original_length, 1)


def require_token_positions(name: str, setup: Setup) -> None:
    """For a method that takes n, a count of tokens, to be the range of the positions."""
    if not setup.in_order:
        raise UsageError(
            f"{name} follows the number of tokens, so it needs the positions 0, 1, 2... Remove "
            "the position scheme, or use a method with a fixed factor."
        )


def log_length_scale(ctx: Context) -> Float[Array, "Q"]:
    """max(1, ln(i + 1) / ln L) for the query whose true position is i."""
    trained = math.log(max(ctx.dims.original_length, 2))
    return jnp.maximum(jnp.log1p(ctx.queries.coords[:, 0]) / trained, 1)


def _first_layer(exempt_layers: int | None, dims: Dims) -> int:
    """The papers exempt two layers. By default so do we, but no more than half of them."""
    return min(2, dims.layers // 2) if exempt_layers is None else exempt_layers


def is_exempt(exempt_layers: int | None, ctx: Context) -> bool:
    return ctx.layer is not None and ctx.layer < _first_layer(exempt_layers, ctx.dims)


def require_a_layer(method: Encoding, exempt_layers: int | None, dims: Dims) -> None:
    if max(method.layers or range(dims.layers)) < (first := _first_layer(exempt_layers, dims)):
        raise UsageError(
            f"{method.name} exempts the layers below {first}, which leaves it none. Lower its "
            "exempt_layers."
        )
