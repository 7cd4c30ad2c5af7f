"""Shifted absolute positions (SHAPE): all positions of a training example move up by one offset.

Each example draws its offset from 0..max_offset-1. Tests use `test_offset`. The authors' code
tests at max_offset, which training never draws; our default of 0 leaves the trained positions
above it for longer inputs. Prompt and answer share an offset, where the authors' encoder and
decoder each draw their own.

With `max_position`, the offset is instead any at which the example still ends below that, so that
every row of a table is trained (Huang et al. 2024, arXiv 2410.02140).

On a grid, by our extension, each axis draws its own offset, and a class token stays at 0.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Encoding, Natural, Params, Setup, Size, UsageError
from pe_research.core.options import refuse_options
from pe_research.encodings.positions.scheme import (
    Draws,
    is_drawing,
    on_axis,
    require_absolute_reader,
    require_first,
)


@dataclasses.dataclass(frozen=True)
class Shifted(Encoding, Draws):
    """Adds a random offset to the positions of each training example."""

    name = "shifted"
    paper = "Kiyono et al. 2021, arXiv 2109.05644"
    evidence = "authors' code"
    default_partner = "sinusoidal(layout='interleaved')"
    reads = ()
    works_on = ("sequences", "grids")

    max_offset: Size = 32
    test_offset: Natural = 0
    max_position: Size | None = None

    def check(self, setup: Setup) -> None:
        if self.max_offset == 1:
            raise UsageError("shifted(max_offset=1) would always draw 0. Raise max_offset.")
        require_absolute_reader(self.name, setup)
        if self.max_position:
            refuse_options(self, ("max_offset",), "with max_position")
            require_first(self.name, setup)
            if setup.grid or self.max_position <= setup.dims.train_tokens:
                raise UsageError(
                    "shifted's max_position is for sequences, and must be above the number of "
                    "tokens in the longest training example. Raise it, or use max_offset."
                )

    def shows(self, setup: Setup) -> Setup:
        if self.max_position:
            span = max(self.max_position, setup.span + self.test_offset)
            return dataclasses.replace(setup, span=span)
        highest = max(self.max_offset - 1, self.test_offset)
        return dataclasses.replace(setup, span=setup.span + highest)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        offset = jnp.asarray(self.test_offset)
        if is_drawing(ctx):
            purposes = [on_axis("shifted offset", axis) for axis in range(pos.shape[1])]
            high = self.max_position - ctx.length if self.max_position else self.max_offset - 1
            draws = [self.integer(ctx.example_key, p, 0, high) for p in purposes]
            offset = jnp.stack(draws)
        return pos + offset * ctx.is_patch[:, None]
