"""Fuzzy positions (ViTAR): in training, x[r, c] + a learned table read at (r + s1, c + s2).

s1 and s2 are uniform within half a patch of 0. Tests read the table at exact positions, resized to
their grid. Our choices: each patch of each image draws its own offsets; reading is bilinear, with
the border repeated; the table starts as in `learned_2d`; and a class token gets nothing.

`merge_to`, a grid such as 4 or '4x6', adds the paper's token merger (see `token_merger.py`), which
takes every larger grid down to that one before any position or class token is added. Other methods
in a sum see the merged grid, and take it for a change of resolution.

The paper also trains on several resolutions. Here there is one, so the merger learns only the
number of passes that the training grid needs.
"""

import dataclasses

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import Context, Dims, Encoding, NonNegative, Params, Setup, UsageError, derive
from pe_research.core.resolution import Resolution, shape_of
from pe_research.encodings.positions.scheme import is_drawing
from pe_research.encodings.refusals import require_grid_positions
from pe_research.encodings.vision.resizing import resized_at
from pe_research.encodings.vision.token_merger import init_merger, merge


@dataclasses.dataclass(frozen=True)
class Fuzzy(Encoding):
    """A learned table, read at randomly jittered positions in training and added to the input."""

    name = "fuzzy"
    paper = "Fan et al. 2024, arXiv 2403.18361"
    evidence = "paper"
    reads = ("input_pos",)
    works_on = ("grids",)
    no_decay = ("table",)

    merge_to: Resolution | None = None
    init_scale: NonNegative = 0.02

    def merged(self, grid: tuple[int, ...] | None) -> tuple[int, ...]:
        sides = grid or ()
        return tuple(map(min, sides, shape_of(self.merge_to))) if self.merge_to else sides

    def overrides(self, hook: str) -> bool:
        return bool(self.merge_to) if hook == "regrid" else super().overrides(hook)

    def check(self, setup: Setup) -> None:
        require_grid_positions(self.name, setup)
        if not self.merge_to:
            return
        if self.merged(setup.dims.train_grid) == setup.dims.train_grid:
            raise UsageError(
                f"fuzzy(merge_to={self.merge_to!r}) would merge nothing in training, and so never "
                "learn to. merge_to counts patches: lower it, or raise train.resolution."
            )
        # The merger is checked first, before `in_order` can tell of a scheme.
        for partner in setup.partners:
            if partner.overrides("positions"):
                raise UsageError(
                    f"fuzzy with merge_to needs each patch's own row and column, which "
                    f"{partner.name} replaces. Keep one."
                )

    def shows(self, setup: Setup) -> Setup:
        grid = self.merged(setup.grid)
        return dataclasses.replace(setup, grid=grid, span=min(setup.span, max(grid)))

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        table = jax.random.normal(derive(key, "table"), (*self.merged(dims.train_grid), dims.width))
        merger = init_merger(key, dims.width) if self.merge_to else {}
        return {"table": self.init_scale * table, **merger}

    def regrid(
        self, params: Params, x: Float[Array, "*grid D"], ctx: Context
    ) -> Float[Array, "*new_grid D"]:
        return merge(params, x, shape_of(self.merge_to), ctx.dims.heads) if self.merge_to else x

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        pos = ctx.keys.pos
        if is_drawing(ctx):
            pos += jax.random.uniform(derive(ctx.example_key, self.name), pos.shape) - 0.5
        rows = resized_at(params["table"], ctx.select(pos), ctx.grid or (), "bilinear")
        return x + rows * ctx.select(ctx.is_patch)[:, None]
