"""Positional skip-wise training (PoSE): the positions of a training example jump once.

Of n tokens, the first a stay at 0..a-1 and the rest move up by u. Each example draws a from
1..(n+1)//2 and u from 0..max_position-n. Tests use plain positions. The authors fine-tune a RoPE
whose frequencies are scaled to `max_position`; no scaling is implied here.

The method acts on positions only, because a task cannot lose tokens. The authors also cut the
second chunk from later in the document, and `kept_tokens` does that for data of your own,
given an end from `text_end_range`.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Num

from pe_research.core import Context, Params
from pe_research.encodings.positions.scheme import Draws, LongerWindow, is_drawing


def skipped(pos: Num[Array, "*T"], first_length: ArrayLike, skip: ArrayLike) -> Num[Array, "*T"]:
    return jnp.where(pos < first_length, pos, pos + skip)


def text_end_range(train_length: int, document_length: int) -> tuple[int, int]:
    """Where the second chunk may end, both limits included. Only five windows of text are used."""
    return min(train_length, document_length), min(5 * train_length, document_length)


def kept_tokens(length: int, first_length: ArrayLike, text_end: ArrayLike) -> Int[Array, "length"]:
    """Indices into a document: its start, then the tokens just before `text_end`."""
    return skipped(jnp.arange(length), first_length, jnp.subtract(text_end, length))


@dataclasses.dataclass(frozen=True)
class Pose(LongerWindow, Draws):
    """Trains on two runs of positions with a random gap between them."""

    name = "pose"
    paper = "Zhu et al. 2023, arXiv 2309.10400"
    evidence = "authors' code"
    default_partner = "rope"

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        if not is_drawing(ctx):
            return pos
        key, n = ctx.example_key, ctx.length
        first_length = self.integer(key, "pose first_length", 1, (n + 1) // 2)
        skip = self.integer(key, "pose skip", 0, self.window(ctx.dims) - n)
        return skipped(pos, first_length, skip)
