"""Rotary embedding: channel pair m of q and k at position t rotates by t * base^(-2m/R).

R is `rotary_width`, the whole head by default; later channels pass through. `interleaved` pairs
channels (2m, 2m+1), as the paper and the randomized-encodings study do; `half` pairs (m, m+R/2),
as Llama does.

On a grid, the first half of the pairs rotate with the row and the rest with the column, each half
as a RoPE of width R/2. A class token is not rotated. That extension is ours: `rope_axial` is the
published one, with the column first and a base that suits small grids.
"""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.core import (
    QKV,
    Context,
    Count,
    Encoding,
    Keys,
    Params,
    Positive,
    Queries,
    Setup,
    UsageError,
)
from pe_research.core.shapes import require_shapes

Layout = Literal["interleaved", "half"]


def rope_frequencies(width: int, base: float) -> Float[np.ndarray, "M"]:
    """The frequency of each of the M = width/2 pairs, in radians per position."""
    return base ** (-np.arange(0, width, 2) / width)


def angles(pos: Float[Array, "T"], width: int, base: float = 10_000.0) -> Float[Array, "T 1 M"]:
    """The float32 angle of each of the M = width/2 pairs, the same for all heads."""
    return pos.astype(jnp.float32)[:, None, None] * rope_frequencies(width, base).astype(np.float32)


def axial_angles(pos: Float[Array, "T A"], width: int, base: float) -> Float[Array, "T 1 M"]:
    """`angles`, with an equal run of the pairs for each axis."""
    return jnp.concatenate([angles(axis, width // len(pos.T), base) for axis in pos.T], axis=-1)


def rotate_pairs(
    x: Float[Array, "T H Dh"],
    cos: Float[Array, "T #H M"],
    sin: Float[Array, "T #H M"],
    layout: Layout = "interleaved",
) -> Float[Array, "T H Dh"]:
    """Maps each of the first M pairs (a, b) to (a cos - b sin, a sin + b cos)."""
    pairs = cos.shape[-1]
    axis, shape = (-1, (pairs, 2)) if layout == "interleaved" else (-2, (2, pairs))
    a, b = jnp.unstack(x[..., : 2 * pairs].reshape(*x.shape[:-1], *shape), axis=axis)
    rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(*x.shape[:-1], -1)
    return jnp.concatenate([rotated.astype(x.dtype), x[..., 2 * pairs :]], axis=-1)


def rotate_qk(
    q: Queries,
    k: Keys,
    angle: Float[Array, "K #H M"],
    ctx: Context,
    layout: Layout = "interleaved",
    amplitude: float | Float[Array, "M"] = 1.0,
) -> tuple[Queries, Keys]:
    """Rotates queries and keys by their tokens' angles, and scales the rotated channels."""
    cos, sin = amplitude * jnp.cos(angle), amplitude * jnp.sin(angle)
    q = rotate_pairs(q, ctx.select(cos), ctx.select(sin), layout)
    return q, rotate_pairs(k, cos, sin, layout)


def require_pairs(name: str, setup: Setup, rotary_width: int | None = None) -> None:
    """Refuses a width that does not give each axis the same number of channel pairs."""
    _require_pairs(name, setup.dims.head_width, setup.dims.axes, rotary_width)


def _require_pairs(name: str, head_width: int, axes: int, rotary_width: int | None) -> None:
    width, multiple = rotary_width or head_width, 2 * axes
    if width % multiple or width > head_width:
        raise UsageError(
            f"{name} rotates pairs of channels, so it cannot rotate {width} in a head of width "
            f"{head_width}: it needs a multiple of {multiple} that fits. Change "
            f"{'rotary_width' if rotary_width else 'the head width (model.width / model.heads)'}."
        )


class Rotary(Encoding):
    """Base of the methods that rotate q and k as RoPE does, by angles of their own."""

    layout: Layout = "interleaved"  # An option only where a subclass declares it as one.

    def key_angles(self, params: Params, ctx: Context) -> Float[Array, "K #H M"]:
        raise NotImplementedError

    def qkv(self, params: Params, q: Queries, k: Keys, v: Keys, ctx: Context) -> QKV:
        return *rotate_qk(q, k, self.key_angles(params, ctx), ctx, self.layout), v


@dataclasses.dataclass(frozen=True)
class Rope(Encoding):
    """Rotates queries and keys by an angle proportional to their position."""

    name = "rope"
    paper = "Su et al. 2021, arXiv 2104.09864"
    evidence = "library"
    reads = ("layer_pos",)
    works_on = ("sequences", "grids")
    shift_invariant = True

    base: Positive = 10_000.0
    layout: Layout = "interleaved"
    rotary_width: Count | None = None

    def rotate(
        self, x: Float[Array, "T H Dh"], pos: Float[Array, "T *A"]
    ) -> Float[Array, "T H Dh"]:
        """Rotates queries or keys. `x` may have batch axes before its last three."""
        pos = jnp.asarray(pos)
        pos = pos[:, None] if pos.ndim == 1 else pos
        batch = "".join(f"B{n} " for n in range(x.ndim - 3))
        require_shapes("Rope.rotate", {}, pos=(pos, "T A"), x=(x, f"{batch}T H Dh"))
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise UsageError(f"Rope.rotate needs x to hold floats, not {x.dtype}. Convert it.")
        _require_pairs(self.name, x.shape[-1], pos.shape[1], self.rotary_width)
        angle = axial_angles(pos, self.rotary_width or x.shape[-1], self.base)
        return rotate_pairs(x, jnp.cos(angle), jnp.sin(angle), self.layout)

    def check(self, setup: Setup) -> None:
        require_pairs(self.name, setup, self.rotary_width)

    def qkv(self, params: Params, q: Queries, k: Keys, v: Keys, ctx: Context) -> QKV:
        pos = ctx.keys.pos if ctx.dims.axes > 1 else ctx.keys.pos[:, 0]
        return self.rotate(q, ctx.select(pos)), self.rotate(k, pos), v
