"""Attention with linear biases: bias[h, i, j] = -slope_h * |i - j|, not divided by sqrt(Dh).

The symmetric form cannot tell left from right in an encoder. `half_step` shortens every distance
to the left by 0.5, as the randomized-encodings study does for that reason. `split` is another
remedy: the first half of the heads look only left and the others only right, each half with the
slopes of a model of H/2 heads.

On a grid the distance is Euclidean, as in `alibi_2d`, and a class token has no bias. There is no
one left or right there, so both options are refused.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.core import Context, Encoding, Keys, Params, Queries, Scores, Setup, UsageError
from pe_research.core.options import Count, convert, refuse_options
from pe_research.core.shapes import require_shapes
from pe_research.encodings.refusals import require_patch_queries

# Finite, so that a row with nothing on its side still has a softmax.
_HIDDEN = -1e9


def slopes(heads: int) -> Float[np.ndarray, "H"]:
    """The authors' slopes. Heads past a power of two take every other slope of the next power."""
    heads = convert(heads, Count, "heads")
    power = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return (2.0 ** (-8 * steps / power)).astype(np.float32)


def separation(ctx: Context) -> Float[Array, "Q K"]:
    """The signed distance in a sequence. On a grid its length, which is 0 for a class token."""
    if ctx.dims.axes == 1:
        return ctx.distance[..., 0]
    squared = jnp.sum(ctx.distance**2, axis=-1)
    apart = ctx.between_patches & (squared != 0)
    # A scheme may learn its positions, and a root has no gradient at 0.
    return apart * jnp.sqrt(jnp.where(apart, squared, 1))


def linear_bias(distance: Float[Array, "Q K"], heads: int, half_step: bool = False) -> Scores:
    """The bias for query position minus key position."""
    require_shapes("linear_bias", {}, distance=(distance, "Q K"))
    distance, half_step = jnp.asarray(distance), convert(half_step, bool, "half_step")
    gap = jnp.abs(distance) - (0.5 * (distance > 0) if half_step else 0)
    return -gap * slopes(heads)[:, None, None]


@dataclasses.dataclass(frozen=True)
class Alibi(Encoding):
    """Lowers each logit in proportion to distance, with a fixed slope for each head."""

    name = "alibi"
    paper = "Press et al. 2022, arXiv 2108.12409"
    evidence = "authors' code"
    reads = ("distance",)
    works_on = ("sequences", "grids")
    shift_invariant = True

    half_step: bool = False
    split: bool = False

    def check(self, setup: Setup) -> None:
        require_patch_queries(self, setup)
        if setup.grid:
            refuse_options(self, ("half_step", "split"), "on a grid")
        if self.split and (not setup.dims.sees_later_keys or setup.dims.heads % 2):
            raise UsageError(
                "alibi(split=True) makes half the heads look right, so it needs an encoder with "
                "an even model.heads. Change those, or remove the option."
            )

    def bias(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        if not self.split:
            return linear_bias(separation(ctx), ctx.dims.heads, self.half_step)
        half = linear_bias(ctx.distance[..., 0], ctx.dims.heads // 2, self.half_step)
        back = ctx.queries.index[:, None] - ctx.keys.index
        return jnp.concatenate([jnp.where(side, half, _HIDDEN) for side in (back >= 0, back <= 0)])
