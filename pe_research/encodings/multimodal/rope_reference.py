"""R-RoPE: video tokens are at (f, r, c), and reference image n at (n, offset + r, offset + c).

Rows and columns get 2 floor(Dh/6) channels each and time the rest, each axis with the whole range
of frequencies on adjacent channels. A clip of one frame is taken to be a reference. A video larger
than `offset` collides with the references.

The authors' model has one video, and reads its text by cross-attention. Here frames count on from
one video to the next, and text is not rotated.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.core import Context, Dims, Setup, Size, UsageError
from pe_research.encodings.multimodal.segments import Clips, MixedRope, before
from pe_research.encodings.sequence.rope import angles


@dataclasses.dataclass(frozen=True)
class RopeReference(MixedRope):
    """Puts reference images beside the video, in rows and columns of their own."""

    name = "rope_reference"
    paper = "Zhang et al. 2025, arXiv 2510.18573"
    evidence = "authors' code"
    reads = ()
    shift_invariant = True
    layout = "interleaved"

    offset: Size = 80

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if setup.dims.head_width < 6:
            raise UsageError("rope_reference needs heads at least 6 wide. Widen them.")

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K 3"]:
        is_image, is_video = clips.frames == 1, clips.frames > 1
        frames = before(clips.ends_clip * is_video * clips.frames)
        time = is_video * frames + is_image * before(clips.ends_clip & is_image)
        moved = (
            time[:, None] * np.array([1, 0, 0])
            + is_image[:, None] * np.array([0, 1, 1]) * self.offset
        )
        return clips.within + moved

    def angles(self, ids: Float[Array, "K 3"], dims: Dims) -> Float[Array, "K 1 M"]:
        side = dims.head_width // 6 * 2
        widths = dims.head_width - 2 * side, side, side
        by_axis = [angles(axis, n, self.base) for axis, n in zip(ids.T, widths, strict=True)]
        return jnp.concatenate(by_axis, -1)
