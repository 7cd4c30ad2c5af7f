"""SPDER: every hidden layer's activation is sin(z) sqrt(|z|), and the input is the raw coordinate.

The first layer has z = omega (W x + b), with x from -1 to 1 and W and b uniform as in SIREN. In
later layers the authors divide the initial kernels by omega and multiply z by it. Here neither is
done, which starts alike, so their learning rate of 1e-4 is about 3e-3 for those layers.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import Context, Dims, Params, Positive, Setup, derive
from pe_research.encodings.fields.features import FieldEncoding, require_whole_input

_FLOOR = 1e-12  # The root has no slope at 0, though the product has.


@dataclasses.dataclass(frozen=True)
class Spder(FieldEncoding):
    """A sine that grows with the root of its input, as the activation."""

    name = "spder"
    paper = "Shah and Sitawarin 2023, arXiv 2306.15242"
    evidence = "authors' code"

    omega: Positive = 30.0

    def check(self, setup: Setup) -> None:
        require_whole_input(self, setup)

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        drawn = jax.random.uniform(derive(key, "first"), (dims.axes + 1, dims.width), minval=-1)
        return {"kernel": drawn[1:] / dims.axes, "bias": drawn[0] / dims.axes**0.5}

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        centred = 2 * ctx.queries.pos[..., None] - 1
        return self.omega * ((centred * params["kernel"]).sum(1) + params["bias"])

    def activation(
        self, params: Params, z: Float[Array, "K D"], ctx: Context
    ) -> Float[Array, "K D"]:
        return jnp.sin(z) * jnp.sqrt(jnp.maximum(abs(z), _FLOOR))
