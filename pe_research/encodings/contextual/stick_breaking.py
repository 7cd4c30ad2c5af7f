"""Stick-breaking attention: from the nearest key back, each takes a share of what is left.

With b = sigmoid(logit), weight_ij = b_ij * product over visible t > j of (1 - b_it). There is no
softmax, and a row sums to less than 1. `remainder` gives what is left to the query's own value,
as the authors' test does. A query skips its own key unless `include_self`.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pe_research.core import Context, Encoding, Keys, Params, Queries, Scores
from pe_research.encodings.contextual.common import sum_after


def stick_weights(logits: Scores, visible: Bool[Array, "Q K"]) -> Scores:
    """The attention weights, from logarithms so that a long product cannot lose its gradient."""
    log_left = sum_after(jax.nn.log_sigmoid(-logits), visible)
    return jnp.where(visible, jnp.exp(jax.nn.log_sigmoid(logits) + log_left), 0)


@dataclasses.dataclass(frozen=True)
class StickBreaking(Encoding):
    """Replaces the softmax by shares that the nearest matching keys take first."""

    name = "stick_breaking"
    paper = "Tan et al. 2024, arXiv 2410.17980"
    evidence = "authors' code"
    causal_only = True
    reads = ()

    include_self: bool = False
    remainder: bool = True

    def weights(self, params: Params, logits: Scores, ctx: Context) -> Scores:
        other = ctx.keys.index != ctx.queries.index[:, None]
        return stick_weights(logits, ctx.visible & (other | self.include_self))

    def mix(self, params: Params, weights: Scores, v: Keys, ctx: Context) -> Queries:
        if not self.remainder:
            return jnp.zeros(())
        return (1 - weights.sum(-1)).T[..., None] * ctx.select(v)
