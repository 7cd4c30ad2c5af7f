"""Fused softmax attention, for encodings that do not need the attention weights.

Its gradient is written out, since that saves two passes over the attention weights and keeps every
product in the form that XLA computes fastest on a CPU.
With E = exp(S - max S), z = sum E and O = E V / z, dS = E * (G V^T - sum(G * O)), where G = dO / z.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pe_research.core.encoding import Keys, Queries, Scores

Kept = tuple[Array, ...]


@jax.custom_vjp
def softmax_attention(
    q: Queries, k: Keys, v: Keys, bias: Float[Array, "#H #Q #K"], visible: Bool[Array, "Q K"]
) -> Queries:
    """softmax(q k^T + bias) v over the visible keys, in float32. `q` is already scaled."""
    return _forward(q, k, v, bias, visible)[0]


def _product(a: Float[Array, "H M N"], b: Float[Array, "H N O"]) -> Float[Array, "H M O"]:
    return jax.lax.dot_general(a, b, (([2], [1]), ([0], [0])), preferred_element_type=jnp.float32)


def _forward(q: Queries, k: Keys, v: Keys, bias: Array, visible: Array) -> tuple[Queries, Kept]:
    logits = _product(q.swapaxes(0, 1), k.transpose(1, 2, 0)) + bias
    logits = jnp.where(visible, logits, jnp.finfo(logits.dtype).min)
    raised = jnp.exp(logits - logits.max(-1, keepdims=True))
    total = raised.sum(-1).T[..., None]
    out = _product(raised.astype(v.dtype), v.swapaxes(0, 1)).swapaxes(0, 1) / total
    return out, (q, k, v, bias, visible, raised, total, out)


def _backward(kept: Kept, d_out: Queries) -> tuple[Queries, Keys, Keys, Scores, None]:
    q, k, v, bias, visible, raised, total, out = kept
    g = d_out / total
    mean = (g * out).sum(-1).T[..., None]
    g = g.astype(v.dtype)
    d_logits = raised * (_product(g.swapaxes(0, 1), v.transpose(1, 2, 0)) - mean)
    d_logits = jnp.where(visible, d_logits, 0)  # For a row that sees no key.
    d_bias = d_logits.sum([n for n in range(3) if bias.shape[n] == 1], keepdims=True)
    d_logits = d_logits.astype(q.dtype)
    d_q = _product(d_logits, k.swapaxes(0, 1)).swapaxes(0, 1)
    d_k = _product(q.transpose(1, 2, 0), d_logits).transpose(2, 0, 1)
    d_v = _product(g.transpose(1, 2, 0), raised.astype(v.dtype)).transpose(2, 0, 1)
    return d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), d_bias, None


softmax_attention.defvjp(_forward, _backward)
