"""HIIF: layer l is given binary digit l + 1 of a point's position in its cell.

That is floor(2^(l+1) u) mod 2 on each axis, for the offset u from 0 to 1. The first layer reads the
features at the cell's corners, each times its bilinear weight. The authors compute those from a
small image, and have linear attention after that layer. Here they are a learned table of `cells`
cells along each axis.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import Context, Count, Dims, Params, derive
from pe_research.encodings.fields.features import FieldEncoding, projection


@dataclasses.dataclass(frozen=True)
class Hierarchical(FieldEncoding):
    """Gives each layer one more binary digit of the position within a coarse grid's cell."""

    name = "hierarchical"
    paper = "Jiang et al. 2024, arXiv 2412.03748"
    evidence = "library"
    reads = ("input_pos", "layer_pos")

    cells: Count = 8

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        shape = (self.cells + 1) ** dims.axes, dims.width
        return {"corners": 0.1 * jax.random.normal(derive(key, "corners"), shape)}

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        return {"projection": 0.1 * projection(key, dims.axes, dims)}

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        apart = ctx.queries.pos.T[..., None] * self.cells - jnp.arange(self.cells + 1)
        weights = functools.reduce(jax.vmap(jnp.kron), jnp.maximum(1 - abs(apart), 0))
        return x + weights @ params["corners"]

    def block(self, params: Params, x: Float[Array, "K D"], ctx: Context) -> Float[Array, "K D"]:
        digits = jnp.floor(ctx.keys.pos * self.cells * 2 ** ((ctx.layer or 0) + 1)) % 2
        return x + digits @ params["projection"]
