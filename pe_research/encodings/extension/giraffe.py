"""Giraffe's bases. The power basis is theta'_m = theta_m / s * (1 - 2m/R)^power.

With `truncate`, and c = 2 pi / L, a frequency below c then becomes c/16, and one below c/8 becomes
0. The truncated basis alone is `giraffe(power=0, truncate=True)`. The order of the steps, and m
counted from 0, are those of the authors' code, against which each basis is checked. They fine-tune.
"""

import dataclasses

import numpy as np

from pe_research.core import Context, NonNegative, Params
from pe_research.core.extension import Factor
from pe_research.encodings.extension.rotary import Frequencies, Rescaling


@dataclasses.dataclass(frozen=True)
class Giraffe(Rescaling):
    """Lowers RoPE's low frequencies by a power law, or truncates them to zero."""

    name = "giraffe"
    paper = "Pal et al. 2023, arXiv 2308.10882"
    evidence = "authors' code"

    factor: Factor = 1.0
    power: NonNegative = 0.5
    truncate: bool = False

    def frequencies(self, params: Params, ctx: Context) -> Frequencies:
        theta = self.theta(ctx.dims) / self.factor
        theta = theta * (1 - np.arange(len(theta)) / len(theta)) ** self.power
        if not self.truncate:
            return theta
        cutoff = 2 * np.pi / ctx.dims.original_length
        return np.select([theta >= cutoff, theta >= cutoff / 8], [theta, cutoff / 16], 0.0)
