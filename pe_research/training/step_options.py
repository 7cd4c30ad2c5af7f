"""How a step is computed on each kind of device. These choices change results by rounding only."""

import dataclasses
import math

from pe_research.core.composition import compose
from pe_research.models import Model
from pe_research.training.devices import Placement
from pe_research.training.recipe import InputSize, Recipe

# A micro-batch has about this many numbers in its residual stream, which suits a core's cache...
_STREAM = 576 * 64
# ...and at least this many tokens, or loading the parameters would outweigh using them.
_FEWEST_TOKENS = 576
_ROWS_RECOMPUTED = 64  # With rematerialization, the most queries that attend at a time.
ROWS_IN_CACHE = 256  # Longer inputs are scored in query blocks of at most this many rows.


@dataclasses.dataclass(frozen=True)
class StepOptions:
    cores: int = 0  # That one member has to itself. If it has any, it takes micro-batches.
    remat: bool = False  # Whether blocks are rematerialized in the backward pass.

    @classmethod
    def of(cls, placement: Placement) -> "StepOptions":
        # A TPU pads narrow heads and short rows to its 128 lanes, so they are costly to keep.
        return cls(placement.cores, remat=placement.mesh.devices.flat[0].platform == "tpu")

    def training_model(self, recipe: Recipe, size: InputSize) -> Model:
        if not self.remat:
            return recipe.model
        tokens = recipe.tokens(size)
        rows = math.ceil(tokens / math.ceil(tokens / _ROWS_RECOMPUTED))
        return dataclasses.replace(recipe.model, remat=True, query_block=rows)

    def micro_batch(self, recipe: Recipe, size: InputSize, batch_size: int) -> int:
        """The examples to take at a time: a divisor of `batch_size`."""
        if not self.cores:
            return batch_size
        tokens = self.cores * max(_FEWEST_TOKENS, _STREAM / recipe.model_settings.width)
        divisors = [n for n in range(1, batch_size + 1) if batch_size % n == 0]
        return min(divisors, key=lambda n: abs(math.log(n * recipe.tokens(size) / tokens)))

    def scoring_micro_batch(self, recipe: Recipe, size: InputSize, batch_size: int) -> int:
        """In query blocks, each micro-batch would work out the terms of every distance again."""
        parts = compose(recipe.encoding).parts
        is_long = recipe.tokens(size) > ROWS_IN_CACHE
        if recipe.scores_whole_batches or (is_long and any("distance" in p.reads for p in parts)):
            return batch_size
        return self.micro_batch(recipe, size, batch_size)
