"""Phase shift calibration (PSC): q and k become x * (1 + tanh(silu(x W1) W2) / 2), before RoPE.

Each head of each layer has its own square W1 and W2, for q and for k. W1 starts at zero, which
makes the method the identity until it is fine-tuned, and W2 uniform within 1/sqrt(head width). It
acts first wherever it is written, and on its own brings a plain `rope`.

The authors train it together with LoRA, which is not implied here.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import QKV, Context, Dims, Encoding, Keys, Params, Queries


def _calibrated(
    x: Float[Array, "T H Dh"], w1: Float[Array, "H Dh Dh"], w2: Float[Array, "H Dh Dh"]
) -> Float[Array, "T H Dh"]:
    hidden = jax.nn.silu(jnp.einsum("thd,hde->the", x, w1))
    return x * (1 + jnp.tanh(jnp.einsum("the,hed->thd", hidden, w2)) / 2)


@dataclasses.dataclass(frozen=True)
class Psc(Encoding):
    """Scales each channel of queries and keys by a learned gain, before RoPE rotates them."""

    name = "psc"
    paper = "Zhu et al. 2024 (EMNLP)"
    evidence = "authors' code"
    default_partner = "rope"
    shift_invariant = True
    reads = ()

    def attach(self, earlier: tuple[Encoding, ...]) -> tuple[Encoding, ...]:
        return (self, *earlier)

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        shape = (dims.heads, dims.head_width, dims.head_width)
        q, k = jax.random.uniform(key, (2, *shape), minval=-1) / math.sqrt(dims.head_width)
        return {"q1": jnp.zeros(shape), "q2": q, "k1": jnp.zeros(shape), "k2": k}

    def qkv(self, params: Params, q: Queries, k: Keys, v: Keys, ctx: Context) -> QKV:
        q = _calibrated(q, params["q1"], params["q2"])
        return q, _calibrated(k, params["k1"], params["k2"]), v
