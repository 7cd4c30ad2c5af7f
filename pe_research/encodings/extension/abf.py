"""Adjusted base frequency: theta'_m = base^(-2m/R), with the option `base` in place of rope's.

The default is the paper's, chosen for L = 4096 and followed by training on long inputs.
`base_bound` suggests one for other sizes. Checked against `transformers`.
"""

import dataclasses
from typing import ClassVar

from pe_research.core import Context, Params, Positive
from pe_research.core.encoding import Evidence
from pe_research.encodings.extension.rotary import Frequencies, Rescaling
from pe_research.encodings.sequence.rope import rope_frequencies


@dataclasses.dataclass(frozen=True)
class Abf(Rescaling):
    """Gives RoPE another base, usually a larger one."""

    name = "abf"
    paper = "Xiong et al. 2023, arXiv 2309.16039"
    evidence: ClassVar[Evidence] = "library"
    any_scheme = True

    base: Positive = 500_000.0

    def frequencies(self, params: Params, ctx: Context) -> Frequencies:
        return rope_frequencies(self.rotary_width(ctx.dims), self.base)
