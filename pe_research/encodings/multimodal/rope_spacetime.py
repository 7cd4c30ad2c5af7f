"""The spatio-temporal RoPE of EVA02-AT: an axial rotation and one in time, whose angles add.

Half of the pairs rotate with the row and half with the column, at `base`, and all of them with
time, at `time_base`. The paper gives neither base, and has no text. Here time counts frames and
text tokens alike, so text gets plain RoPE. The learned tables that its model also adds are left
out.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Dims, Positive, Setup, UsageError
from pe_research.encodings.multimodal.segments import Clips, MixedRope
from pe_research.encodings.sequence.rope import angles, axial_angles


@dataclasses.dataclass(frozen=True)
class RopeSpacetime(MixedRope):
    """Rotates every pair both by time and by a row or column."""

    name = "rope_spacetime"
    paper = "Wang et al. 2025, arXiv 2506.14356"
    evidence = "paper"
    shift_invariant = True
    layout = "interleaved"

    base: Positive = 100.0
    time_base: Positive = 10_000.0

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if setup.dims.head_width % 4:
            raise UsageError(
                "rope_spacetime gives rows and columns as many pairs, so it needs a head width "
                "that is a multiple of 4. Change model.width or model.heads."
            )

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K 3"]:
        time = clips.start(clips.frames, ctx) + clips.frame
        return jnp.stack([time, clips.row, clips.column], -1)

    def angles(self, ids: Float[Array, "K 3"], dims: Dims) -> Float[Array, "K 1 M"]:
        in_time = angles(ids[:, 0], dims.head_width, self.time_base)
        return in_time + axial_angles(ids[:, 1:], dims.head_width, self.base)
