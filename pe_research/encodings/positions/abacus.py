"""Abacus embeddings: a digit's position is its index within its number, from 1, plus an offset.

Every other token is at 0. Digits are the token ids below the "radix" tag. Training draws one offset
for a batch from 0..max_offset, which is 99 in the authors' code; tests use 0. These indices match
significance only if the task writes every number with its units first.

Only the input sees these positions. Layers keep the true ones, so `abacus+learned+rope` is the
Abacus table beside an ordinary RoPE.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pe_research.core import Context, Natural, Params, Setup, UsageError
from pe_research.encodings.positions.scheme import Draws, FirstScheme, is_drawing


def abacus_positions(
    is_digit: Bool[Array, "T"], offset: ArrayLike, document_start: Int[Array, "T"]
) -> Int[Array, "T"]:
    index = jnp.arange(len(is_digit))
    before_run = jax.lax.cummax(jnp.where(is_digit, document_start - 1, index))
    return jnp.where(is_digit, index - before_run + offset, 0)


@dataclasses.dataclass(frozen=True)
class Abacus(FirstScheme, Draws):
    """Numbers each digit by its index within its own number, from a random offset."""

    name = "abacus"
    paper = "McLeish et al. 2024, arXiv 2405.17399"
    evidence = "authors' code"
    causal_only = True  # An encoder's answer slots are blanks, which would all be at 0.
    needs_tags = ("radix",)
    default_partner = "learned"
    mixes_tokens = "within documents"

    max_offset: Natural = 20

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if not any("input_pos" in partner.reads for partner in setup.partners):
            raise UsageError(
                "abacus chooses positions only for the input, and nothing here reads those. Add "
                "its table, as in abacus+learned+rope."
            )

    def shows(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, span=setup.span + self.max_offset + 1)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        if ctx.layer is not None:
            return pos
        offset: ArrayLike = 0
        if is_drawing(ctx):
            offset = self.integer(ctx.key, "abacus offset", 0, self.max_offset)
        is_digit = ctx.keys.ids < ctx.keys.tags["radix"]
        return abacus_positions(is_digit, offset, ctx.document_start)[:, None].astype(pos.dtype)
