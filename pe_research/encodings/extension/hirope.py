"""Hierarchical RoPE: RoPE's low frequencies measure the distance to far keys in segments.

From `window` on, their distance is segment_i - segment_j + window - 1. The highest `token_share` of
the frequencies keep the distance in tokens, so each should complete a period within L. A segment
ends at the task's separator, which in text is the end of a sentence; with `segment_tokens`, it is
that long. The default window is L/8, the paper's share.

Written from the paper, with no code to check against. It leaves two things open: here the token's
index does not restart in each segment, and a key exactly `window` away is far.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pe_research.core import Context, Count, Dims
from pe_research.core.options import Fraction
from pe_research.encodings.contextual.bipe import bilevel_positions
from pe_research.encodings.extension.remapping import NearAndFar, Positions


@dataclasses.dataclass(frozen=True)
class Hirope(NearAndFar):
    """Gives RoPE's low frequencies the distance in segments, not tokens, for distant keys."""

    name = "hirope"
    paper = "Zhang et al. 2024, arXiv 2403.19115"
    evidence = "paper"
    mixes_tokens = "within documents"

    window: Count | None = None
    token_share: Fraction = 0.5
    segment_tokens: Count | None = None

    @property
    def needs_tags(self) -> tuple[str, ...]:
        return () if self.segment_tokens else ("separator",)

    def near(self, dims: Dims) -> int:
        return self.window or max(dims.original_length // 8, 1)

    def segments(self, ctx: Context) -> Int[Array, "K"]:
        if self.segment_tokens:
            return ctx.keys.index // self.segment_tokens
        segment = bilevel_positions(ctx.keys.ids == ctx.keys.tags["separator"])[0]
        return segment - segment[ctx.document_start] if ctx.has_documents else segment

    def remapped(self, ctx: Context) -> Positions:
        pairs = self.rotary_width(ctx.dims) // 2
        is_high = np.arange(pairs) < self.token_share * pairs
        segment = self.segments(ctx)[:, None]
        return (
            jnp.where(is_high, ctx.queries.pos, ctx.select(segment) + self.near(ctx.dims) - 1),
            jnp.where(is_high, ctx.keys.pos, segment),
        )
