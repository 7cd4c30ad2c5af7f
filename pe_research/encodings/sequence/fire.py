"""FIRE: bias[:, i, j] = MLP(psi(i - j) / (psi(max(i, L)) + eps)), with psi(z) = ln(1 + |c z|).

Each layer learns c, an MLP with one hidden layer, and a multiplier in L = |multiplier * threshold|.
Only queries past L have their distances rescaled, so training must reach past it: `threshold` is
a quarter of the training length by default, where ports for long inputs have 512.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import (
    Context,
    Count,
    Dims,
    Encoding,
    Keys,
    Params,
    Positive,
    Queries,
    Scores,
    Setup,
)


def progress(
    distance: Float[Array, "Q K"], reach: Float[Array, "Q"], c: Float[Array, ""], eps: float
) -> Float[Array, "Q K"]:
    """Each distance divided by its query's thresholded position, on a logarithmic scale."""
    return jnp.log1p(jnp.abs(c * distance)) / (jnp.log1p(jnp.abs(c * reach))[:, None] + eps)


@dataclasses.dataclass(frozen=True)
class Fire(Encoding):
    """A bias from an MLP of the distance, normalized by the query's position."""

    name = "fire"
    paper = "Li et al. 2023, arXiv 2310.04418"
    evidence = "library"
    causal_only = True  # Only towards the past does the query's position bound the distance.
    reads = ("layer_pos", "distance")
    no_gradient = ("b2",)  # It moves a whole row, which the softmax undoes.

    hidden: Count = 32
    threshold: Positive | None = None
    eps: Positive = 1e-6

    def check(self, setup: Setup) -> None:
        setup.require_rising(self.name)

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        first, second = jax.random.split(key)
        w1, b1 = jax.random.uniform(first, (2, self.hidden), minval=-1)
        w2 = jax.random.uniform(second, (self.hidden, dims.heads), minval=-1)
        mlp = {"w1": w1, "b1": b1, "w2": w2 / math.sqrt(self.hidden), "b2": jnp.zeros(dims.heads)}
        return {"c": jnp.float32(0.1), "multiplier": jnp.float32(1), **mlp}

    def bias(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        trained = ctx.dims.pretrain_tokens or ctx.dims.train_tokens
        threshold = jnp.abs(params["multiplier"] * (self.threshold or trained / 4))
        reach = jnp.maximum(ctx.queries.pos[:, 0], threshold)
        share = progress(ctx.distance[..., 0], reach, params["c"], self.eps)
        hidden = jax.nn.relu(share[..., None] * params["w1"] + params["b1"])
        bias = jnp.einsum("qkw,wh->hqk", hidden, params["w2"], precision="highest")
        return bias + params["b2"][:, None, None]
