"""Position coupling: digits of equal significance share a position, in operands and answer alike.

A token's position is start + its "significance" tag, and 0 where the tag is -1. Training draws the
start for each example, from 1 up to the highest that keeps the example within `max_position`.
Tests start at 1. `max_position` is by default twice the slots of the longest training example, or
about six times its digits; longer tests reach positions that no draw trains. As in the authors'
code, positions rise with significance. Their addition recipe has max_position=202, for tests on
200 digits.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from pe_research.core import Context, Dims, Params, Setup, Size
from pe_research.encodings.positions.scheme import Draws, FirstScheme, is_drawing


def coupled_positions(significance: Int[Array, "T"], start: ArrayLike) -> Int[Array, "T"]:
    return jnp.where(significance < 0, 0, significance + start)


@dataclasses.dataclass(frozen=True)
class Coupled(FirstScheme, Draws):
    """Gives digits of equal significance one position, counted from a random start."""

    name = "coupled"
    paper = "Cho et al. 2024, arXiv 2405.20671"
    evidence = "authors' code"
    needs_tags = ("significance",)
    default_partner = "learned"

    max_position: Size | None = None  # The highest position that a draw may reach.

    def highest(self, dims: Dims) -> int:
        return self.max_position or 2 * dims.train_tokens

    def shows(self, setup: Setup) -> Setup:
        # The tags are not known here, but no significance reaches the number of tokens.
        return dataclasses.replace(
            setup, span=max(self.highest(setup.dims), setup.span) + 1, rising=False
        )

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        significance = ctx.keys.tags["significance"]
        start: ArrayLike = 1
        if is_drawing(ctx):
            highest = jnp.max(significance, where=ctx.keys.valid, initial=0)
            start = self.integer(
                ctx.example_key, "coupled start", 1, self.highest(ctx.dims) - highest
            )
        return coupled_positions(significance, start)[:, None].astype(pos.dtype)
