"""CABLE: ALiBi over a distance to which each token adds a step of its own.

bias_ij = -g_i |c_i - c_j|, where c is the running sum of the steps, for each head. `weighted`, the
authors' later release, has steps relu(x W + b) and g_i = softplus(x_i W' + b'). `softplus`, their
first, has steps softplus(x W + b) and g = 1, and in a decoder equals `fox` with W and b negated.
That release does not divide q.k by sqrt(Dh); we always do. Both variants start as the first does.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_research.core import Context, Dims, Encoding, Keys, Params, Queries, Scores
from pe_research.encodings.contextual.common import gate, init_gate, sum_after


def stepped_distance(
    steps: Float[Array, "H K"], behind: Bool[Array, "Q K"], ahead: Bool[Array, "Q K"] | None
) -> Scores:
    """|c_i - c_j|, counting the visible keys up to each query and those `ahead` of it."""
    distance = sum_after(steps[:, None], behind)
    if ahead is None:
        return distance
    return distance + jnp.cumsum(jnp.where(ahead, steps[:, None], 0), axis=2)


@dataclasses.dataclass(frozen=True)
class Cable(Encoding):
    """Lowers each logit by a distance that the tokens in between choose."""

    name = "cable"
    paper = "Veisi et al. 2025, arXiv 2503.08067"
    evidence = "authors' code"
    reads = ()

    variant: Literal["weighted", "softplus"] = "weighted"

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        weight = init_gate(key, "weight", dims) if self.variant == "weighted" else {}
        return init_gate(key, "step", dims) | weight

    def bias(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        later = ctx.keys.index > ctx.queries.index[:, None]
        sides = ctx.visible & ~later, ctx.visible & later if ctx.dims.sees_later_keys else None
        steps = gate(params, "step", ctx.keys.x)
        if self.variant == "softplus":
            return -stepped_distance(jax.nn.softplus(steps), *sides)
        weight = jax.nn.softplus(gate(params, "weight", ctx.queries.x))
        return -weight[..., None] * stepped_distance(jax.nn.relu(steps), *sides)
