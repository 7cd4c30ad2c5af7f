"""Training on segments: runs of tokens keep the positions that they have in a longer window.

The abstract gives only that idea, and the details are ours. An example is cut into `segments` runs
of nearly equal length. Each example draws as many shifts from 0..max_position-n and sorts them, so
the runs stay in order and never overlap. Tests use plain positions.

The method acts on positions only, because a task cannot lose tokens. In the paper the text jumps
with them: for data of your own, use the result of `segment_positions` to index the document too.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Num

from pe_research.core import Context, Count, Params, Setup, UsageError, derive
from pe_research.encodings.positions.scheme import LongerWindow, is_drawing, require_absolute_reader


def segment_positions(
    pos: Num[Array, "*T"], length: ArrayLike, shifts: Int[Array, "S"]
) -> Num[Array, "*T"]:
    segment = pos.astype(int) * len(shifts) // length
    return pos + jnp.sort(shifts)[jnp.minimum(segment, len(shifts) - 1)]  # Padding is past the end.


@dataclasses.dataclass(frozen=True)
class Segmented(LongerWindow):
    """Trains on several runs of positions, put at random in a longer window."""

    name = "segmented"
    paper = "Karypis et al. 2023, arXiv 2310.14633"
    evidence = "abstract"

    segments: Count = 4

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if self.segments == 1:
            require_absolute_reader("segmented(segments=1)", setup)
        if self.segments > setup.dims.train_tokens:
            raise UsageError(
                f"segmented cannot cut {setup.dims.train_tokens} training tokens into "
                f"{self.segments} segments. Ask for fewer."
            )

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        if not is_drawing(ctx):
            return pos
        key, room = derive(ctx.example_key, self.name), self.window(ctx.dims) - ctx.length
        shifts = jax.random.randint(key, (self.segments,), 0, room + 1)
        return segment_positions(pos, ctx.length, shifts)
