"""One position is marked by adding 1 to its first channel, and no other is told where it is.

Chiang and Cholak use it to show that a model can fail at longer lengths though no position is new.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Encoding, Natural, Params, Setup, UsageError


@dataclasses.dataclass(frozen=True)
class Marked(Encoding):
    """Marks a single position."""

    name = "marked"
    paper = "Chiang and Cholak 2022, arXiv 2202.12172"
    evidence = "paper"
    reads = ("input_pos",)

    position: Natural = 0

    def check(self, setup: Setup) -> None:
        setup.require_whole_numbers(self.name)
        if self.position >= setup.span:
            raise UsageError(f"marked's position must be below {setup.span}, or no token has it.")

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        return x + (ctx.queries.pos == self.position) * (jnp.arange(x.shape[-1]) == 0)
