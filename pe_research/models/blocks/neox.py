"""GPT-NeoX's block, which Pythia has too."""

import dataclasses

from pe_research.models.block import Block
from pe_research.models.choices import Init, Mlp


@dataclasses.dataclass(frozen=True, kw_only=True)
class Neox(Block):
    """Attention and a GELU MLP in parallel, each after its own LayerNorm, with biases."""

    name = "neox"
    paper = "Black et al. 2022, arXiv 2204.06745"

    mlp: Mlp = "gelu"
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    parallel: bool = True
    init: Init = "neox"
