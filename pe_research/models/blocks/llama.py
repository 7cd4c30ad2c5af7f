"""Llama's block. Its MLP has three matrices, so a ratio of 8/3 gives it the size of a plain 4."""

import dataclasses
from typing import Literal

from pe_research.models.block import Block
from pe_research.models.choices import Mlp


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama(Block):
    """Pre-norm RMS norm and a SwiGLU MLP, with no biases."""

    name = "llama"
    paper = "Touvron et al. 2023, arXiv 2302.13971"

    norm: Literal["layer", "rms"] = "rms"
    mlp: Mlp = "swiglu"
