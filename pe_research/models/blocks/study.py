"""The block of the randomized-encodings study, which is the original Transformer's."""

import dataclasses

from pe_research.models.block import Block, NormAt, Scale
from pe_research.models.choices import Init


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(Block):
    """Post-norm LayerNorm and a ReLU MLP, with tokens multiplied by the root of the width."""

    name = "study"
    paper = "Ruoss et al. 2023, arXiv 2305.16843"
    drops_plain_tokens = False

    norm_at: NormAt = "post"
    mlp_bias: bool = True
    head_bias: bool = True
    embedding_scale: Scale = "sqrt"
    init: Init = "study"
