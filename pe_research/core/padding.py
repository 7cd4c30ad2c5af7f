"""Padding on the left or in the middle. Hooks never see it: they get the real tokens together."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pe_research.core.context import Context


def with_right_padding(
    function: Callable[..., Any], ctx: Context, rows: Sequence[Array], keys: Sequence[Array] = ()
) -> Any:
    """`function(*rows, *keys, ctx)`, with all padding zeroed and moved behind the real tokens.

    `rows` and the results have a row for each query, and `keys` one for each key. The results
    come back in the caller's order, with zeros for padding.
    """
    if ctx.is_right_padded:
        return function(*rows, *keys, ctx)
    valid, valid_rows = ctx.keys.valid, ctx.queries.valid
    stays = valid | bool(ctx.grid)  # A patch's slot is its cell, so nothing moves on a grid.
    key_order, row_order = jnp.argsort(~stays), jnp.argsort(~ctx.select(stays))

    def new_slot(slot: Any) -> Array:
        return jnp.sum(stays & (ctx.keys.index < slot))

    moved = ctx.replace(keys=_zeroed(ctx.keys, valid)).reordered(key_order)
    moved = moved.replace(
        length=stays.sum(),
        answer_start=new_slot(ctx.answer_start),
        _rows=ctx._rows and (new_slot(ctx._rows[0]), ctx._rows[1]),
        _right_padding=moved.keys.valid,
    )
    results = function(
        *(_zeroed(a, valid_rows)[row_order] for a in rows),
        *(_zeroed(a, valid)[key_order] for a in keys),
        moved,
    )
    return _zeroed(jax.tree.map(lambda a: a[jnp.argsort(row_order)], results), valid_rows)


def _zeroed(tree: Any, valid: Bool[Array, "T"]) -> Any:
    return jax.tree.map(lambda a: jnp.where(valid, a.T, jnp.zeros((), a.dtype)).T, tree)
