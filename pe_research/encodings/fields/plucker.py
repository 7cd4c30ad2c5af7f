"""A pixel's ray, or the point that it sees, in place of its coordinates.

A `ray` from the camera at o in the unit direction u is [u, o x u], which is the same from anywhere
along it (Kant et al. 2024, arXiv 2402.05235). A `point` is o + depth u, as in 3DPPE: each axis is
scaled from -`bound`..`bound` to 0..1 and goes through a logit, and then in the order y, x, z
through a sinusoid of `width` channels, with angles 2 pi p 10000^(-2m/width). That paper predicts
the depth, and here the task gives it.
"""

import dataclasses
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.core import Context, Dims, Params, Positive
from pe_research.core.options import Within, refuse_options
from pe_research.encodings.fields.features import InputFeatures
from pe_research.encodings.sequence.sinusoidal import sinusoid


def point_sinusoid(points: Float[Array, "Q 3"], width: int) -> Float[Array, "Q 3width"]:
    angles = 2 * jnp.pi * points[:, np.array([1, 0, 2])]
    return sinusoid(angles, width, layout="interleaved").reshape(len(points), -1)


@dataclasses.dataclass(frozen=True)
class Plucker(InputFeatures):
    """The Pluecker coordinates of a pixel's ray, or a sinusoid of the point that it hits."""

    name = "plucker"
    paper = "Shu et al. 2022, arXiv 2211.14710"
    evidence = "authors' code"
    reads = ()
    needs_tags = ("origin", "direction", "depth")

    form: Literal["ray", "point"] = "ray"
    width: Annotated[int, Within(lambda n: 2 <= n <= 2**16 and n % 2 == 0, "even")] = 128
    bound: Positive = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form == "ray":
            refuse_options(self, ("width", "bound"), "on rays")

    def count(self, dims: Dims) -> int:
        return 6 if self.form == "ray" else 3 * self.width

    def features(self, params: Params, ctx: Context) -> Float[Array, "Q F"]:
        origin, direction, depth = (ctx.queries.tags[name] for name in self.needs_tags)
        if self.form == "ray":
            return jnp.concatenate([direction, jnp.cross(origin, direction)], -1)
        scaled = (origin + depth[:, None] * direction + self.bound) / (2 * self.bound)
        return point_sinusoid(jax.scipy.special.logit(scaled.clip(1e-5, 1 - 1e-5)), self.width)
