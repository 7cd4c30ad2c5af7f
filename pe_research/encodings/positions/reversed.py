"""Reverse positional encoding: the prompt counts down to 0, and the answer counts up from 0.

The newest inputs then have the same positions at every length. The authors reverse the sinusoids
of an encoder and leave those of its decoder in order. Here one model holds both: the prompt plays
the encoder's input, and the rest, from a decoder's separator on, the decoder's. The positions tell
a causal model how much of the prompt is still to come.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pe_research.core import Context, Params, Setup
from pe_research.encodings.positions.scheme import FirstScheme, prompt_slots


def reversed_positions(pos: Float[Array, "*T"], prompt_length: ArrayLike) -> Float[Array, "*T"]:
    past_prompt = pos - prompt_length
    return jnp.where(past_prompt < 0, -1 - past_prompt, past_prompt)


@dataclasses.dataclass(frozen=True)
class Reversed(FirstScheme):
    """Numbers the prompt from its end, and the answer from its start."""

    name = "reversed"
    paper = "Rizzello et al. 2023, arXiv 2302.00341"
    evidence = "authors' code"
    default_partner = "sinusoidal(layout='interleaved')"

    def shows(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, rising=False)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        return reversed_positions(pos, prompt_slots(ctx))
