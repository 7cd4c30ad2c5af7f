"""STRING: a distance r of `shift` or more becomes r - shift + local.

It makes better use of lengths up to L, and distances stay below L only for L + shift - local
tokens. `shift` is L/3 by default, as the authors advise; `local` is L/16, and theirs is 128. The
default `amplitude`, 1 + 0.1 ln 2, is a constant of their code. Checked against that code's path for
decoding, which counts the key at r = shift once, as far.
"""

import dataclasses

import jax.numpy as jnp

from pe_research.core import (
    Context,
    Count,
    Dims,
    Keys,
    Natural,
    Params,
    Positive,
    Queries,
    Scores,
    Setup,
    UsageError,
)
from pe_research.encodings.extension.remapping import NearAndFar, Positions
from pe_research.encodings.sequence.rope import rotate_pairs


@dataclasses.dataclass(frozen=True)
class String(NearAndFar):
    """Shows RoPE distant keys at the short distances that it was trained on most."""

    name = "string"
    paper = "An et al. 2024, arXiv 2410.18745"
    evidence = "authors' code"
    shift_invariant = True

    shift: Count | None = None
    local: Natural | None = None
    amplitude: Positive = 1.069315

    def near(self, dims: Dims) -> int:
        return self.shift or max(dims.original_length // 3, 1)

    def restart(self, dims: Dims) -> int:
        return dims.original_length // 16 if self.local is None else self.local

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if (local := self.restart(setup.dims)) > (shift := self.near(setup.dims)):
            raise UsageError(
                f"string's local ({local}) exceeds its shift ({shift}), which would move keys "
                "further off. Lower local, or raise shift."
            )

    def remapped(self, ctx: Context) -> Positions:
        return ctx.queries.pos - self.near(ctx.dims) + self.restart(ctx.dims), ctx.keys.pos

    def dot(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        # As in yarn, the amplitude scales only the rotated channels. The query takes the key's too.
        gain = jnp.full((1, 1, self.rotary_width(ctx.dims) // 2), self.amplitude**2)
        return super().dot(params, rotate_pairs(q, gain, 0 * gain, self.rope.layout), k, ctx)
