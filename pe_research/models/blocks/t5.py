"""T5's block, without cross-attention, and without its relative bias, which is the encoding `t5`.

T5 also has dropout after its final norm, which this leaves out.
"""

import dataclasses
from typing import Literal

from pe_research.core import Positive
from pe_research.core.options import Rate
from pe_research.models.block import Block, Scale
from pe_research.models.choices import Init


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5(Block):
    """Pre-norm RMS norm and a ReLU MLP, with unscaled attention, no biases and a tied head."""

    name = "t5"
    paper = "Raffel et al. 2020, arXiv 1910.10683"

    norm: Literal["layer", "rms"] = "rms"
    norm_eps: Positive = 1e-6
    tied: bool = True
    attention_scale: Scale = "none"
    head_scale: Scale = "sqrt"
    attention_dropout: Rate | None = None
    mlp_dropout: Rate | None = None
    init: Init = "t5"
