"""Context-aware RoPE: each token chooses how far it advances the rotation angles.

f_t = 1 / (1 + softplus(x_t W + b)) for each head, and pair m of q and k at token i rotates by the
sum over t <= i of f_t^m. The paper starts from RoPE without saying how. Our choices: the bias b,
set with W = 0 so that f = base^(-2/Dh); m counted from 0; a W for each layer, which reads the
attention's input; and the use in encoders.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_research.core import Context, Dims, Extension, Params, Positive, Setup, UsageError
from pe_research.encodings.contextual.common import gate
from pe_research.encodings.refusals import refuse_partners
from pe_research.encodings.sequence.rope import Layout, Rotary


def running_angles(
    log_ratio: Float[Array, "K H"], valid: Bool[Array, "K"], pairs: int
) -> Float[Array, "K H pairs"]:
    """The running sum of f^m, given ln f."""
    steps = jnp.exp(log_ratio[..., None] * jnp.arange(pairs))
    return jnp.cumsum(jnp.where(valid[:, None, None], steps, 0), axis=0)


@dataclasses.dataclass(frozen=True)
class Carope(Rotary):
    """Rotary angles that accumulate at frequencies chosen by each token."""

    name = "carope"
    paper = "Veisi et al. 2025, arXiv 2507.23083"
    evidence = "paper"
    reads = ()

    base: Positive = 10_000.0
    layout: Layout = "interleaved"

    def check(self, setup: Setup) -> None:
        if self.base <= 1:
            raise UsageError(f"carope's base must be above 1, not {self.base}.")
        # The first pair's frequency is fixed, so one pair alone would be plain RoPE.
        if setup.dims.head_width % 2 or setup.dims.head_width < 4:
            raise UsageError(
                f"carope needs an even head width of 4 or more, not {setup.dims.head_width}. "
                "Change model.width or model.heads."
            )
        reason = "all queries share carope's angles, which would count the keys that a mask hides"
        # A window that is added after training only limits reach, and keeps nothing secret.
        trained = tuple(part for part in setup.partners if not isinstance(part, Extension))
        refuse_partners(self, dataclasses.replace(setup, partners=trained), ("mask",), reason)

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        wanted = math.expm1(2 * math.log(self.base) / dims.head_width)
        bias = wanted + math.log(-math.expm1(-wanted))  # The inverse of softplus.
        return {
            "rate": jnp.zeros((dims.width, dims.heads)),
            "rate_bias": jnp.full(dims.heads, bias, jnp.float32),
        }

    def key_angles(self, params: Params, ctx: Context) -> Float[Array, "K H M"]:
        log_ratio = -jnp.log1p(jax.nn.softplus(gate(params, "rate", ctx.keys.x)))
        return running_angles(log_ratio.T, ctx.keys.valid, ctx.dims.head_width // 2)
