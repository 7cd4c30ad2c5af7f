"""Position interpolation: theta'_m = theta_m / s, which is RoPE at the positions t / s.

Short inputs change too, and the paper fine-tunes afterwards. Checked against `transformers`.
"""

import dataclasses

from pe_research.core import Context, Params
from pe_research.core.extension import Factor
from pe_research.encodings.extension.rotary import Frequencies, Rescaling


@dataclasses.dataclass(frozen=True)
class Linear(Rescaling):
    """Position interpolation: divides all of RoPE's frequencies by the same factor."""

    name = "linear"
    paper = "Chen et al. 2023, arXiv 2306.15595"
    evidence = "library"
    any_scheme = True

    factor: Factor = 4.0

    def frequencies(self, params: Params, ctx: Context) -> Frequencies:
        return self.theta(ctx.dims) / self.factor
