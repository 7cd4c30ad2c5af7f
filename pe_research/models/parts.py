"""The small layers that blocks are made of."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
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


class Norm(nn.Module):
    """LayerNorm, or RMSNorm if it is not `centered`, with the parameters that Flax's have."""

    epsilon: float
    dtype: str = "float32"
    centered: bool = False
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        out = _standardized(self.centered, self.epsilon, wide)
        out *= self.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        if self.use_bias:
            out += self.param("bias", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        return out.astype(self.dtype)


def _with_gain(centered: bool, epsilon: float, x: Array) -> tuple[Array, Array]:
    x = x - x.mean(-1, keepdims=True) if centered else x
    gain = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)
    return x * gain, gain


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _standardized(centered: bool, epsilon: float, x: Array) -> Array:
    return _with_gain(centered, epsilon, x)[0]


@_standardized.defjvp
def _derivative(centered: bool, epsilon: float, given: Any, changes: Any) -> tuple[Array, Array]:
    """Written out, it needs the result alone, and half as many passes over it."""
    (out, gain), (change,) = _with_gain(centered, epsilon, *given), changes
    along = out * jnp.mean(out * change, -1, keepdims=True)
    along += change.mean(-1, keepdims=True) if centered else 0
    return out, gain * (change - along)
