"""Sinusoids added to the input: sin and cos of t * base^(-2m/D), for m below D/2.

`concat` puts all sines before all cosines, as the randomized-encodings study does. `interleaved`
alternates them, as the paper does. `concat_endpoint` is fairseq's table, whose lowest frequency
is exactly 1/base.

On a grid, a table of width D/2 for the row comes before one for the column, and a class token gets
zeros. `sincos_2d` has the published layouts, which put the column first.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.core import Context, Encoding, Params, Positive, Setup, UsageError
from pe_research.core.options import Count, convert

Layout = Literal["concat", "interleaved", "concat_endpoint"]


def sinusoid(
    pos: Float[Array, "*T"], width: int, base: float | Array = 10_000.0, layout: Layout = "concat"
) -> Float[Array, "*T width"]:
    """The float32 table row of each position."""
    pos, width = jnp.asarray(pos), convert(width, Count, "width")
    layout = convert(layout, Layout, "layout")
    if not isinstance(base, Array):  # A learned base has no value to check under `jit`.
        base = convert(base, Positive, "base")
    if width % 2:
        raise UsageError(
            f"A sinusoid pairs sines with cosines, so width must be even, not {width}."
        )
    pairs = width // 2
    steps = max(pairs - 1, 1) if layout == "concat_endpoint" else pairs
    frequencies = (base ** (-np.arange(pairs) / steps)).astype(np.float32)
    angles = pos.astype(jnp.float32)[..., None] * frequencies
    table = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1 if layout == "interleaved" else -2)
    return table.reshape(*pos.shape, width)


def by_axis(table: Callable[[Array, int], Array], ctx: Context) -> Float[Array, "Q D"]:
    """The queries' `table(pos, width)` for each axis, side by side. Zeros for a class token."""
    rows = [table(axis, ctx.dims.width // ctx.dims.axes) for axis in ctx.queries.pos.T]
    return jnp.where(ctx.select(ctx.is_patch)[:, None], jnp.concatenate(rows, axis=-1), 0)


def require_width(name: str, setup: Setup, multiple: int) -> None:
    if setup.dims.width % multiple:
        raise UsageError(
            f"{name} needs model.width to be a multiple of {multiple}, not {setup.dims.width}."
        )


@dataclasses.dataclass(frozen=True)
class Sinusoidal(Encoding):
    """Fixed sinusoids added to the input."""

    name = "sinusoidal"
    paper = "Vaswani et al. 2017, arXiv 1706.03762"
    evidence = "library"
    reads = ("input_pos",)
    works_on = ("sequences", "grids")

    base: Positive = 10_000.0
    layout: Layout = "concat"

    def check(self, setup: Setup) -> None:
        require_width(self.name, setup, 2 * setup.dims.axes)

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        return x + by_axis(functools.partial(sinusoid, base=self.base, layout=self.layout), ctx)
