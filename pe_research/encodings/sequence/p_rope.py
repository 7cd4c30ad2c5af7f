"""p-RoPE: pair m rotates by t * base^(-2m/Dh) if m < floor(fraction * Dh/2).

The other pairs are not rotated. It drops RoPE's lowest frequencies and keeps the rest.
`rope(rotary_width=...)` differs: it spreads the whole range of frequencies over fewer channels.

On a grid, by our extension, the row has the first half of each head's pairs and the column the
rest, and each drops its own lowest frequencies. A class token is not rotated.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.core import Context, Params, Positive, Setup, UsageError
from pe_research.core.options import Fraction
from pe_research.encodings.sequence.rope import Layout, Rotary, angles, require_pairs


@dataclasses.dataclass(frozen=True)
class PRope(Rotary):
    """RoPE without its lowest frequencies: those pairs are not rotated."""

    name = "p_rope"
    paper = "Barbero et al. 2024, arXiv 2410.06205"
    evidence = "library"
    reads = ("layer_pos",)
    works_on = ("sequences", "grids")
    shift_invariant = True

    fraction: Fraction = 0.75
    base: Positive = 10_000.0
    layout: Layout = "interleaved"

    def rotated_pairs(self, head_width: int) -> int:
        return int(self.fraction * head_width // 2)

    def angles(self, pos: Float[Array, "T"], head_width: int) -> Float[Array, "T 1 M"]:
        rotating = np.arange(head_width // 2) < self.rotated_pairs(head_width)
        return angles(pos, head_width, self.base) * rotating

    def check(self, setup: Setup) -> None:
        require_pairs(self.name, setup)
        if not self.rotated_pairs(setup.dims.head_width // setup.dims.axes):
            raise UsageError(
                f"p_rope(fraction={self.fraction}) rotates no pair in a head of width "
                f"{setup.dims.head_width}. Raise the fraction, or write none."
            )

    def key_angles(self, params: Params, ctx: Context) -> Float[Array, "K 1 M"]:
        width = ctx.dims.head_width // ctx.dims.axes
        return jnp.concatenate([self.angles(axis, width) for axis in ctx.keys.pos.T], axis=-1)
