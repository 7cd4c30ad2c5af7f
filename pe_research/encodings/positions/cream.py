"""CREAM: a training example's head, middle and tail are spread over `factor` times its length.

With n tokens and s = factor, the first h keep their positions, the last h end at s*n - 1, and the
m = n - 2h between them form a run that ends at e. A coin for each batch sets h to n//3 or to 4s.
Each example draws g, the floor of a normal with mean s + 1 clipped to [2, 2s], and then e from
h + (m-1)*g//2 to g*n//2 - h - 1. The authors' code clips, where their abstract says truncated.
Tests use plain positions. No scaling of RoPE's frequencies is implied here.

Departures: n is each batch's own length; h is n//3 whenever 4s would leave no middle; a fractional
upper limit is rounded down; the normal is inverted exactly, not on a grid. The method acts on
positions only, because a task cannot lose tokens. `kept_tokens` chooses text for data of your own.
"""

import dataclasses

import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, ArrayLike, Float, Int, Num

from pe_research.core import Context, Count, Params, Positive, Setup, UsageError
from pe_research.encodings.positions.scheme import Draws, FirstScheme, is_drawing

Whole = int | Int[Array, ""]


def middle_end_range(
    length: Whole, head: Whole, factor: int, sigma: float, quantile: ArrayLike
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Where the middle may end, both limits included, given a uniform draw from [0, 1)."""
    halves = jnp.clip(factor + 1 + sigma * ndtri(quantile), 2, 2 * factor).astype(int)
    return head + (length - 2 * head - 1) * halves // 2, halves * length // 2 - head - 1


def three_pieces(
    pos: Num[Array, "*T"], length: Whole, head: Whole, middle_end: Whole, window: Whole
) -> Num[Array, "*T"]:
    tail_start = length - head
    shift = jnp.where(pos < tail_start, middle_end + 1 - tail_start, window - length)
    return jnp.where(pos < head, pos, pos + shift)


def kept_tokens(
    length: int, head: Whole, middle_end: Whole, document_length: Whole
) -> Int[Array, "length"]:
    """Indices into a document. A middle that would end beyond it moves to just before the tail."""
    end = jnp.where(middle_end < document_length, middle_end, document_length - head - 1)
    return three_pieces(jnp.arange(length), length, head, end, document_length)


@dataclasses.dataclass(frozen=True)
class Cream(FirstScheme, Draws):
    """Trains on both ends of a longer window, and on a run drawn from near its middle."""

    name = "cream"
    paper = "Wu et al. 2024, arXiv 2406.07138"
    evidence = "authors' code"
    default_partner = "rope"

    factor: Count = 4
    sigma: Positive = 3.0

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if self.factor == 1:
            raise UsageError("cream(factor=1) would move no position. Use a factor of 2 or more.")

    def shows(self, setup: Setup) -> Setup:
        window = self.factor * setup.dims.train_tokens
        return dataclasses.replace(setup, span=max(setup.span, window))

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        if not is_drawing(ctx):
            return pos
        n, short = ctx.length, 4 * self.factor
        coin = self.integer(ctx.key, "cream short_ends", 0, 1)
        head = jnp.where((coin == 1) & (n > 2 * short), short, n // 3)
        quantile = self.fraction(ctx.example_key, "cream quantile")
        low, high = middle_end_range(n, head, self.factor, self.sigma, quantile)
        middle_end = self.integer(ctx.example_key, "cream middle_end", low, high)
        return three_pieces(pos, n, head, middle_end, self.factor * n)
