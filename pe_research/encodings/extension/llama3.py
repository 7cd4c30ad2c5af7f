"""Llama 3's scaling: theta'_m = theta_m * (g_m + (1 - g_m) / s).

Pair m makes t_m = L * theta_m / (2 pi) rotations within L. g_m rises linearly in t_m, from 0 at
`low_freq_factor` rotations to 1 at `high_freq_factor`. The defaults are those of Llama 3.1, which
was then trained on longer inputs. Checked against `transformers`.
"""

import dataclasses

import numpy as np

from pe_research.core import Context, NonNegative, Params, Positive, UsageError
from pe_research.core.extension import Factor
from pe_research.encodings.extension.rotary import Frequencies, Rescaling


@dataclasses.dataclass(frozen=True)
class Llama3(Rescaling):
    """Interpolates the frequencies of RoPE that make few rotations in the training length."""

    name = "llama3"
    paper = "Meta 2024, arXiv 2407.21783"
    evidence = "library"

    factor: Factor = 8.0
    low_freq_factor: NonNegative = 1.0
    high_freq_factor: Positive = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.high_freq_factor <= self.low_freq_factor:
            raise UsageError(
                f"high_freq_factor must be above low_freq_factor, {self.low_freq_factor}."
            )

    def frequencies(self, params: Params, ctx: Context) -> Frequencies:
        theta = self.theta(ctx.dims)
        rotations = ctx.dims.original_length * theta / (2 * np.pi)
        kept = np.interp(rotations, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return theta * (kept + (1 - kept) / self.factor)
