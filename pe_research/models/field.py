"""A coordinate network: an MLP from a point to the value there."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Dims, Encoding, Example
from pe_research.models.answering import Model, Weights
from pe_research.models.settings import ModelSettings

_NEAR = 0.05  # A value counts as right if it is this close.


class CoordinateNetwork(nn.Module):
    settings: ModelSettings
    encoding: Encoding
    channels: int

    @nn.compact
    def __call__(self, ctx: Context) -> Float[Array, "K channels"]:
        encoding, width = self.encoding, self.settings.width
        tree = self.param("encoding", encoding.init_all, ctx.dims)
        params, init = encoding.params_at(tree, None), nn.initializers.he_uniform()
        at_input = encoding.locate(params, ctx, None)

        bias = nn.initializers.normal(0.5)  # At 0, every unit would bend in the middle.
        x = nn.Dense(width, kernel_init=init, bias_init=bias, name="input")(
            2 * at_input.keys.pos - 1
        )
        x = encoding.activation(params, encoding.embed(params, x, at_input), at_input)
        for layer in range(self.settings.layers):
            params, here = encoding.params_at(tree, layer), encoding.at_layer(layer)
            at = here.locate(params, ctx, layer)
            z = nn.Dense(width, kernel_init=init, name=f"block{layer}")(here.block(params, x, at))
            x = here.activation(params, z, at)
        head = nn.Dense(self.channels, kernel_init=nn.initializers.normal(0.01), name="head")
        return 0.5 + head(x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field(Model):
    """Its "logits" are the values themselves."""

    protocol = "points"

    axes: int

    @property
    def dims(self) -> Dims:
        return dataclasses.replace(super().dims, axes=self.axes)

    @property
    def network(self) -> Any:
        return CoordinateNetwork(self.settings, self.encoding, self.output_vocab)

    def logits(
        self, weights: Weights, example: Example, ctx: Context, slots: int
    ) -> Float[Array, "slots channels"]:
        return self.network.apply({"params": weights}, ctx)

    def loss_and_counts(
        self, logits: Float[Array, "R channels"], example: Example
    ) -> tuple[Array, ...]:
        errors = logits - jnp.asarray(example.values)
        return jnp.mean(errors**2), jnp.sum(abs(errors) < _NEAR), jnp.asarray(errors.size)
