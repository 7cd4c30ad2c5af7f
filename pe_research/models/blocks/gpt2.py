"""GPT-2's block, as in the transformers library. nanoGPT's has an exact GELU and no biases."""

import dataclasses

from pe_research.core.options import Rate
from pe_research.models.block import Block
from pe_research.models.choices import Init, Mlp


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpt2(Block):
    """Pre-norm LayerNorm and a GELU MLP, with biases and a tied head."""

    name = "gpt2"
    paper = "Radford et al. 2019"

    mlp: Mlp = "gelu_tanh"
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    tied: bool = True
    attention_dropout: Rate | None = None
    init: Init = "gpt2"
