"""Forgetting attention: a key's attention weight decays by every later token's forget gate.

bias_ij = sum over t = j+1..i of ln f_t, with f_t = sigmoid(x_t W + b) for each head. b starts at
zero, or with `time_constants=(first, last)` where f = exp(-1/tau), for tau spaced geometrically
over the heads. `content=False` drops W, which leaves ALiBi with learned slopes. The other parts of
the paper's "Pro" block do not concern position and are left out.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import (
    Context,
    Dims,
    Encoding,
    Keys,
    Params,
    Positive,
    Queries,
    Scores,
    UsageError,
)
from pe_research.encodings.contextual.common import gate, init_gate, sum_after


@dataclasses.dataclass(frozen=True)
class Fox(Encoding):
    """Lowers each logit by the log forget gates of the tokens since the key."""

    name = "fox"
    paper = "Lin et al. 2025, arXiv 2503.02130"
    evidence = "library"
    causal_only = True
    reads = ()

    content: bool = True
    time_constants: tuple[Positive, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time_constants is not None and len(self.time_constants) != 2:
            raise UsageError(
                "time_constants must hold the first head's and the last head's, such as (2, 128)."
            )

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        params = init_gate(key, "forget", dims)
        if self.time_constants:
            first, last = self.time_constants
            rate = 1 / np.geomspace(first, last, dims.heads)
            # -ln(exp(rate) - 1), in a form that cannot overflow.
            params["forget_bias"] = jnp.asarray(-rate - np.log(-np.expm1(-rate)), jnp.float32)
        return params if self.content else {"forget_bias": params["forget_bias"]}

    def log_gates(self, params: Params, x: Float[Array, "K D"]) -> Float[Array, "H #K"]:
        opening = gate(params, "forget", x) if self.content else params["forget_bias"][:, None]
        return jax.nn.log_sigmoid(opening)

    def bias(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        return sum_after(self.log_gates(params, ctx.keys.x)[:, None], ctx.visible)
