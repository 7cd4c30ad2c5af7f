"""How each family of models draws its first parameters."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pe_research.core import Dims
from pe_research.models.choices import Init

_TO_THE_STREAM = ("out", "mlp_out")


def for_matrix(
    init: Init, std: float, name: str, inputs: int, dims: Dims
) -> nn.initializers.Initializer:
    """For the kernel of the dense layer `name`."""
    fan_in, writes = 1 / math.sqrt(inputs), name in _TO_THE_STREAM
    if init == "study":
        # Flax's default widens the distribution to make up for its truncation; the study does not.
        return nn.initializers.truncated_normal(fan_in)
    if init == "torch":
        return uniform(fan_in)
    deviations = {
        "normal": std,
        "gpt2": std / math.sqrt(2 * dims.layers) if writes else std,
        "neox": 2 / (dims.layers * math.sqrt(dims.width)) if writes else _small(dims),
        # T5's attention is not scaled, so its queries start smaller instead.
        "t5": fan_in / math.sqrt(dims.head_width) if name == "query" else fan_in,
    }
    return nn.initializers.normal(deviations[init])


def for_bias(init: Init, inputs: int) -> nn.initializers.Initializer:
    return uniform(1 / math.sqrt(inputs)) if init == "torch" else nn.initializers.zeros


def token_std(init: Init, std: float, dims: Dims) -> float:
    return {"study": 0.02, "neox": _small(dims), "t5": 1.0, "torch": 1.0}.get(init, std)


def uniform(limit: float) -> nn.initializers.Initializer:
    def draw(key: PRNGKeyArray, shape: tuple[int, ...], dtype: type = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -limit, limit)

    return draw


def _small(dims: Dims) -> float:
    """SmallInit, of Nguyen and Salazar 2019, arXiv 1910.05895."""
    return math.sqrt(2 / (5 * dims.width))
