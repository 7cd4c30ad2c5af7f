"""TAPE: rotary cosines and sines that every layer updates from the content.

The state e starts as RoPE's (cos, sin) and rotates q and k as in half-layout RoPE. With attention
weights A and MLP output y, a layer sets e1 = e + r_h (A e), and then, across heads,
e2 = e1 + ((e1 up) * silu(y gate)) down. The authors' code holds an (H, H) matrix but uses only its
row sums, which are our r. Its random offset of positions in training is left out: outputs do not
depend on it. The last layer's update is unused, so those parameters get no gradient.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import (
    QKV,
    Context,
    Count,
    Dims,
    Encoding,
    Keys,
    Params,
    Positive,
    Queries,
    Setup,
)
from pe_research.encodings.sequence.rope import angles, require_pairs, rotate_pairs


@dataclasses.dataclass(frozen=True)
class Tape(Encoding):
    """Rotary positions as a state that attention and the MLP rewrite in each layer."""

    name = "tape"
    paper = "Zhu et al. 2025, arXiv 2501.00712"
    evidence = "authors' code"
    reads = ("input_pos",)
    shift_invariant = True

    base: Positive = 10_000.0
    hidden: Count | None = None  # Four times the number of heads by default, as released.

    def check(self, setup: Setup) -> None:
        require_pairs(self.name, setup)

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        hidden = self.hidden or 4 * dims.heads
        gate_key, down_key = jax.random.split(key)
        return {
            "attention_gain": jnp.zeros(dims.heads),
            "gate": 0.02 * jax.random.normal(gate_key, (dims.width, hidden)),
            "up": jnp.zeros((dims.heads, hidden)),
            "down": 0.02 * jax.random.normal(down_key, (hidden, dims.heads)),
        }

    def start_state(self, params: Params, ctx: Context) -> Float[Array, "Q H Dh"]:
        angle = angles(ctx.queries.pos[:, 0], ctx.dims.head_width, self.base)
        return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], -1).repeat(ctx.dims.heads, axis=1)

    def qkv(self, params: Params, q: Queries, k: Keys, v: Keys, ctx: Context) -> QKV:
        def rotated(x: Array, state: Array) -> Array:
            cos, sin = jnp.split(state, 2, axis=-1)
            return rotate_pairs(x, cos, sin, "half")

        return rotated(q, ctx.queries.state), rotated(k, ctx.keys.state), v

    def update_state(
        self, params: Params, seen: Float[Array, "Q H Dh"], mlp: Float[Array, "Q D"], ctx: Context
    ) -> Float[Array, "Q H Dh"]:
        state = ctx.queries.state + params["attention_gain"][:, None] * seen
        gate = jax.nn.silu(mlp @ params["gate"])
        return state + jnp.einsum("qhd,he,qe,eg->qgd", state, params["up"], gate, params["down"])
