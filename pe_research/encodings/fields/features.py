"""What the methods for fields share."""

import dataclasses
import math
from typing import ClassVar

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import Context, Dims, Encoding, Params, Setup, UsageError, derive
from pe_research.core.encoding import Reading


def projection(key: PRNGKeyArray, inputs: int, dims: Dims) -> Float[Array, "inputs D"]:
    return jax.random.normal(derive(key, "projection"), (inputs, dims.width)) / math.sqrt(inputs)


def require_whole_input(method: Encoding, setup: Setup) -> None:
    """For a method whose `embed` discards what it is given."""
    if others := [partner.name for partner in setup.partners if partner.overrides("embed")]:
        raise UsageError(
            f"{method.name} and {others[0]} each make a field's first layer. Keep one of them."
        )


@dataclasses.dataclass(frozen=True)
class FieldEncoding(Encoding):
    reads: ClassVar[tuple[Reading, ...]] = ("input_pos",)
    works_on = ("fields",)


@dataclasses.dataclass(frozen=True)
class InputFeatures(FieldEncoding):
    """The network's first layer reads `features` in place of the coordinates."""

    def check(self, setup: Setup) -> None:
        require_whole_input(self, setup)

    def count(self, dims: Dims) -> int:
        raise NotImplementedError

    def features(self, params: Params, ctx: Context) -> Float[Array, "Q F"]:
        raise NotImplementedError

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        return {"projection": projection(key, self.count(dims), dims)}

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        return self.features(params, ctx) @ params["projection"]
