"""Concentric causal attention: a token's id is s plus its ring, counted from the frame's border.

Within a frame, a query sees its own ring and those outside it, whatever their order in the
sequence. All else stays causal, so frames must lie in the prompt. Tokens of one ring cannot be told
apart by position. The authors have one image of 24 by 24; here each frame has rings of its own.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pe_research.core import Context, Params, Setup
from pe_research.encodings.multimodal.segments import Clips, MixedScheme


def ring_of(clips: Clips) -> Int[Array, "K"]:
    inward = jnp.minimum(clips.within, clips.size - 1 - clips.within)
    return jnp.maximum(inward[:, 1:].min(-1), 0)


@dataclasses.dataclass(frozen=True)
class Cca(MixedScheme):
    """Numbers a frame in rings from its border to its centre, and attends in that order."""

    name = "cca"
    paper = "Xing et al. 2024, arXiv 2410.15926"
    evidence = "authors' code"
    causal_only = True

    def shows(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, rising=False)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        clips = Clips.of(ctx)
        rings = (jnp.minimum(clips.rows, clips.columns) + 1) // 2
        start = clips.start(clips.frames * rings, ctx)
        return (start + clips.frame * rings + ring_of(clips))[:, None]

    def mask(self, params: Params, visible: Bool[Array, "Q K"], ctx: Context) -> Bool[Array, "Q K"]:
        clips = Clips.of(ctx)
        ring, first = ring_of(clips), ctx.keys.index - clips.row * clips.columns - clips.column
        same_frame = (ctx.select(first)[:, None] == first) & clips.is_visual
        return jnp.where(same_frame, ring <= ctx.select(ring)[:, None], visible)
