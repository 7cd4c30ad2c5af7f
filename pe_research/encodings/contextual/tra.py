"""Threshold relative attention: keys that score below zero are dropped, and take up no distance.

q and k are divided by their root mean squares. A visible key is kept if its logit s is positive,
and n_ij counts the kept keys from j to i. The attention weights are the softmax over kept keys of
s_ij + n_ij ln sigmoid(x_i W + b); a row that keeps none is zero. The threshold is a jump, so
rounding can flip a key with s near 0. The authors' dropout on logits is left out.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_research.core import QKV, Context, Dims, Encoding, Keys, Params, Positive, Queries, Scores
from pe_research.encodings.contextual.common import gate, sum_from


def threshold_weights(
    logits: Scores, log_decay: Float[Array, "H Q"], visible: Bool[Array, "Q K"]
) -> Scores:
    """The attention weights, for each query's log decay per kept key."""
    kept = visible & (logits > 0)
    count = sum_from(kept.astype(jnp.float32))
    # A finite filler, because -inf would make an empty row NaN.
    logits = jnp.where(kept, logits + count * log_decay[..., None], jnp.finfo(logits.dtype).min)
    return jnp.where(kept, jax.nn.softmax(logits), 0)


@dataclasses.dataclass(frozen=True)
class Tra(Encoding):
    """Drops keys with negative scores, and measures distance in the keys that remain."""

    name = "tra"
    paper = "Opper et al. 2025, arXiv 2503.23174"
    evidence = "authors' code"
    causal_only = True
    reads = ()

    epsilon: Positive = 1e-6

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        both = jax.random.uniform(key, (dims.width + 1, dims.heads), minval=-1, maxval=1)
        both /= math.sqrt(dims.width)
        return {"decay": both[1:], "decay_bias": both[0]}

    def qkv(self, params: Params, q: Queries, k: Keys, v: Keys, ctx: Context) -> QKV:
        def normed(x: Array) -> Array:
            x = x.astype(jnp.float32)
            return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon)

        return normed(q), normed(k), v

    def weights(self, params: Params, logits: Scores, ctx: Context) -> Scores:
        log_decay = jax.nn.log_sigmoid(gate(params, "decay", ctx.queries.x))
        return threshold_weights(logits, log_decay, ctx.visible)
