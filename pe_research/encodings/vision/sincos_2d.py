"""Sinusoids added to the patches: [sin(c w), cos(c w), sin(r w), cos(r w)], the column first.

Each block has F = D/4 channels. `frequencies="mae"` has w_m = base^(-m/F), and `"big_vision"` has
w_m = base^(-m/(F-1)). A class token gets nothing.

On another grid the coordinates continue, as in big_vision. With `resize`, the training grid's
table is resized instead, as MAE does with `bicubic` when it loads a checkpoint.
"""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Encoding, Params, Positive, Setup
from pe_research.core.options import refuse_options
from pe_research.encodings.sequence.sinusoidal import Layout, require_width, sinusoid
from pe_research.encodings.vision.resizing import Resize, require_cells, resized_at


def plane_sinusoid(
    pos: Float[Array, "*T 2"], width: int, base: float = 10_000.0, layout: Layout = "concat"
) -> Float[Array, "*T width"]:
    """The float32 table row of each (row, column)."""
    return sinusoid(pos[..., ::-1], width // 2, base, layout).reshape(*pos.shape[:-1], width)


@dataclasses.dataclass(frozen=True)
class Sincos2d(Encoding):
    """Fixed sinusoids of the column and of the row, added to the input."""

    name = "sincos_2d"
    paper = "He et al. 2022, arXiv 2111.06377"
    evidence = "authors' code"
    reads = ("input_pos",)
    works_on = ("grids",)

    base: Positive = 10_000.0
    frequencies: Literal["mae", "big_vision"] = "mae"
    resize: Resize | None = None

    def check(self, setup: Setup) -> None:
        require_width(self.name, setup, 4)
        if setup.dims.width == 4:
            refuse_options(self, ("base", "frequencies"), "at width 4, which has one frequency")
        if self.resize:
            require_cells(self.name, setup, "Remove the option `resize`.")

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        layout: Layout = "concat" if self.frequencies == "mae" else "concat_endpoint"
        if self.resize:
            cells = jnp.moveaxis(jnp.indices(ctx.dims.train_grid or ()), 0, -1)
            table = plane_sinusoid(cells, ctx.dims.width, self.base, layout)
            rows = resized_at(table, ctx.queries.pos, ctx.grid or (), self.resize)
        else:
            rows = plane_sinusoid(ctx.queries.pos, ctx.dims.width, self.base, layout)
        return x + rows * ctx.select(ctx.is_patch)[:, None]
