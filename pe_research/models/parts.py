"""The small layers that blocks are made of."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.models.choices import Mlp

Stream = Float[Array, "Q D"]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": lambda x: nn.gelu(x, approximate=False),
    "gelu_tanh": nn.gelu,
    "relu2": lambda x: nn.relu(x) ** 2,
    "swiglu": nn.silu,
    "geglu": nn.gelu,
}


class Activation(nn.Module):
    """A layer of its own, so that relevance propagation can give it a rule."""

    mlp: Mlp

    def __call__(self, x: Float[Array, "Q F"], value: Float[Array, "Q F"] | None = None) -> Array:
        """In a gated MLP, `x` is the gate and multiplies `value`."""
        active = _ACTIVATIONS[self.mlp](x)
        return active if value is None else active * value


def product(x: Float[Array, "... I"], kernel: Float[Array, "I O"], *_: Any, **__: Any) -> Array:
    """`x @ kernel`, in the form whose gradient XLA gives to its fast CPU library in a loop."""
    return jnp.inner(x, kernel.T)
