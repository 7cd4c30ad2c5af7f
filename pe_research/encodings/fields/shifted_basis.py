"""Shifted Gaussians: feature k of an axis is exp(-(x - k/K)^2 / (2 sigma^2)), for K `centres`.

The axes' features are concatenated. A smaller sigma raises their stable rank, so that training
points can be told apart, and preserves distance less, so that points between them are guessed
worse; `inspect` draws both. The authors divide by the largest norm in a batch. This divides by the
norm far from the ends, which is the same for every batch.
"""

import dataclasses
import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Count, Dims, Params, Positive
from pe_research.encodings.fields.features import InputFeatures


@dataclasses.dataclass(frozen=True)
class ShiftedBasis(InputFeatures):
    """A row of Gaussian bumps along each axis."""

    name = "shifted_basis"
    paper = "Zheng et al. 2021, arXiv 2107.02561"
    evidence = "authors' code"

    sigma: Positive = 0.01
    centres: Count = 256

    def count(self, dims: Dims) -> int:
        return dims.axes * self.centres

    def features(self, params: Params, ctx: Context) -> Float[Array, "Q F"]:
        apart = ctx.queries.pos[..., None] - jnp.arange(self.centres) / self.centres
        norm = math.sqrt(self.centres * self.sigma * math.sqrt(math.pi))
        return jnp.exp(-0.5 * (apart / self.sigma) ** 2).reshape(len(apart), -1) / norm
