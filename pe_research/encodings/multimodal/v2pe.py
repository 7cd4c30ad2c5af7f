"""V2PE: a text token is 1 after the token before it, and a visual token delta after.

Training draws delta for each clip from 1, 1/2, ... 2^-halvings, and tests use `delta`. The authors
round an image's last id up before text resumes. That never matters with their tiles of 256 tokens,
and is left out.
"""

import dataclasses
from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Params, Setup
from pe_research.core.options import Within
from pe_research.encodings.multimodal.segments import Clips, MixedScheme
from pe_research.encodings.positions.scheme import is_drawing


@dataclasses.dataclass(frozen=True)
class V2pe(MixedScheme):
    """Lets visual tokens take up a random fraction of a position each."""

    name = "v2pe"
    paper = "Ge et al. 2024, arXiv 2412.09616"
    evidence = "authors' code"

    delta: Annotated[float, Within(lambda x: 0 < x <= 1, "above 0 and at most 1")] = 0.25
    halvings: Annotated[int, Within(lambda n: 0 <= n <= 16, "from 0 to 16")] = 8

    def shows(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, whole_numbers=False)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        clips, choices = Clips.of(ctx), tuple(0.5**n for n in range(self.halvings + 1))
        delta = clips.drawn(choices, "v2pe", ctx) if is_drawing(ctx) else self.delta
        steps = jnp.where(clips.is_visual, delta, 1)
        return (jnp.cumsum(steps) - steps[0])[:, None]
