"""What the methods for mixed sequences share: each token's position in its clip, and the rotation.

A clip is F frames of R by C tokens, in frame, row, column order, and an image is a clip of one
frame. In the docstrings (f, r, c) is a token's position in its clip, and s is the value of a
position counter as the clip begins. A text token advances that counter by 1.
"""

import dataclasses
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pe_research.core import Context, Count, Dims, Params, Positive, Setup, UsageError, derive
from pe_research.core.encoding import Reading
from pe_research.encodings.positions.scheme import FirstScheme, require_first
from pe_research.encodings.sequence.rope import Layout, Rotary, require_pairs, rope_frequencies

TAGS = ("frame", "row", "column", "frames", "rows", "columns")


class Clips(NamedTuple):
    """All six are 0 on text."""

    frame: Int[Array, "K"]
    row: Int[Array, "K"]
    column: Int[Array, "K"]
    frames: Int[Array, "K"]
    rows: Int[Array, "K"]
    columns: Int[Array, "K"]

    @classmethod
    def of(cls, ctx: Context) -> "Clips":
        return cls(*(ctx.keys.tags[name] for name in TAGS))

    @property
    def is_visual(self) -> Bool[Array, "K"]:
        return self.frames > 0

    @property
    def within(self) -> Int[Array, "K 3"]:
        return jnp.stack(self[:3], -1)

    @property
    def size(self) -> Int[Array, "K 3"]:
        return jnp.stack(self[3:], -1)

    @property
    def ends_clip(self) -> Bool[Array, "K"]:
        return (self.within + 1 == self.size).all(-1)

    @property
    def clip(self) -> Int[Array, "K"]:
        """How many clips have ended before each token."""
        return before(self.ends_clip)

    def start(self, taken: ArrayLike, ctx: Context) -> Float[Array, "K"]:
        """s for each token, if its clip advances the counter by `taken`."""
        steps = jnp.where(self.is_visual, self.ends_clip * taken, 1)
        return ctx.keys.pos[:, 0] - ctx.keys.index + before(steps)

    def drawn(self, choices: tuple[float, ...], purpose: str, ctx: Context) -> Float[Array, "K"]:
        """One of `choices` for each clip."""
        key = derive(ctx.example_key, purpose)
        picks = jax.random.randint(key, self.frame.shape, 0, len(choices))
        return jnp.asarray(choices, jnp.float32)[picks[self.clip]]


def before(steps: Array) -> Array:
    return jnp.cumsum(steps) - steps


def split(count: int, shares: tuple[int, int, int]) -> tuple[int, int, int]:
    """`count` in about these proportions for time, row and column. The last two are equal."""
    each = max(round(count * shares[1] / sum(shares) - 0.01), 1)
    each = min(each, max((count - 1) // 2, 1))
    return count - 2 * each, each, each


@dataclasses.dataclass(frozen=True)
class MixedRope(Rotary):
    """Pair m of q and k, which is channels m and m + Dh/2, rotates by an id times base^(-2m/Dh)."""

    reads: ClassVar[tuple[Reading, ...]] = ("layer_pos",)
    needs_tags = TAGS
    layout = cast(Layout, "half")  # An annotation would make it an option.

    base: Positive = 10_000.0

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K A"]:
        raise NotImplementedError

    def axes(self, dims: Dims) -> Int[np.ndarray, "#H #M"]:
        """Which id rotates each pair of each head, or -1 for none."""
        raise NotImplementedError

    def angles(self, ids: Float[Array, "K A"], dims: Dims) -> Float[Array, "K #H M"]:
        axes = self.axes(dims)
        frequencies = (axes >= 0) * rope_frequencies(dims.head_width, self.base)
        return ids[:, axes.clip(0)] * frequencies.astype(np.float32)

    def check(self, setup: Setup) -> None:
        require_first(self.name, setup)
        require_pairs(self.name, setup)

    def key_angles(self, params: Params, ctx: Context) -> Float[Array, "K #H M"]:
        return self.angles(self.ids(Clips.of(ctx), ctx).astype(jnp.float32), ctx.dims)


@dataclasses.dataclass(frozen=True)
class SectionedRope(MixedRope):
    """`sections` gives the number of a head's pairs that follow time, row and column."""

    proportions: ClassVar[tuple[int, int, int]] = (2, 3, 3)  # Of the default sections.

    sections: tuple[Count, ...] | None = None

    def shares(self, dims: Dims) -> tuple[int, ...]:
        default = split(dims.head_width // 2, self.proportions)
        return default if self.sections is None else self.sections

    def check(self, setup: Setup) -> None:
        super().check(setup)
        sections, pairs = self.shares(setup.dims), setup.dims.head_width // 2
        if len(sections) != 3 or min(sections) < 1 or sum(sections) != pairs:
            raise UsageError(
                f"{self.name} shares a head's {pairs} pairs of channels among time, row and "
                f"column, and cannot do so as {list(sections)}. Give three sections with that sum, "
                "or widen the heads."
            )


@dataclasses.dataclass(frozen=True)
class MixedScheme(FirstScheme):
    """Gives each token one id, for an encoding of sequences to read."""

    needs_tags = TAGS
    default_partner = "rope"
