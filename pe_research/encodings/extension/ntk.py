"""NTK-aware scaling: the base becomes b * s^(R/(R-2)), so theta'_m = theta_m * s^(-2m/(R-2)).

The highest frequency is kept and only the lowest is divided by all of s, so the usable length is
less than s * L. Checked against the code of the YaRN paper, which wrote the method up.
"""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pe_research.core import Context, Params, Setup, UsageError
from pe_research.core.encoding import Evidence
from pe_research.core.extension import Factor
from pe_research.encodings.extension.rotary import Frequencies, Rescaling


def ntk_scaled(theta: Frequencies, factor: ArrayLike) -> Float[Array, "M"]:
    return theta * jnp.power(factor, -np.linspace(0, 1, len(theta)))


@dataclasses.dataclass(frozen=True)
class Ntk(Rescaling):
    """Raises RoPE's base until the lowest frequency is divided by the factor."""

    name = "ntk"
    paper = "bloc97 2023, in Peng et al. 2023, arXiv 2309.00071"
    evidence: ClassVar[Evidence] = "authors' code"
    any_scheme = True

    factor: Factor = 4.0

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if self.rotary_width(setup.dims) < 4:
            raise UsageError(
                f"{self.name} keeps the highest frequency and interpolates the lowest, and rope "
                "has only one here. Use linear."
            )

    def frequencies(self, params: Params, ctx: Context) -> Float[Array, "M"]:
        return ntk_scaled(self.theta(ctx.dims), self.factor)
