"""The `model` section of a config."""

import dataclasses
from typing import Literal

from pe_research.core import Count, Dims, Encoding, Size, UsageError
from pe_research.core.options import Options, Rate

_MOST_WEIGHTS = 2 * 10**9
_SPACES = {"encoder": "sequences", "decoder": "sequences", "vit": "grids", "field": "fields"}


def kinds_for(encoding: Encoding) -> list[str]:
    return [kind for kind, space in _SPACES.items() if space in encoding.works_on]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(Options):
    """The defaults are the model of the randomized-encodings study."""

    kind: Literal["encoder", "decoder", "vit", "field"] = "encoder"
    layers: Count = 5
    width: Count = 64
    heads: Count = 8
    mlp_ratio: Count = 4
    dropout: Rate = 0.1
    norm: Literal["post", "pre"] = "post"
    dtype: Literal["float32", "bfloat16"] = "float32"
    patch: Size = 4
    pool: Literal["mean", "class"] = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads and self.kind != "field":
            raise UsageError(
                f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})."
            )
        weights = self.layers * (4 + 2 * self.mlp_ratio) * self.width**2
        if weights > _MOST_WEIGHTS:
            raise UsageError(
                f"The model would have {weights:,} weights, and the limit is {_MOST_WEIGHTS:,}, "
                "since each must fit on one device. Lower model.width or model.layers."
            )

    @property
    def dims(self) -> Dims:
        return Dims(
            width=self.width,
            heads=1 if self.kind == "field" else self.heads,
            layers=self.layers,
            causal=self.kind == "decoder",
            axes=2 if self.kind == "vit" else 1,
            class_token=self.pool == "class",
        )
