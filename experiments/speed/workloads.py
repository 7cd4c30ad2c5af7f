"""The work that both sides do: the study's model, at batch 128, on lengths 1 to 40."""

from typing import Any, NamedTuple

import numpy as np

from pe_research.sweep.expansion import expand
from pe_research.training.recipe import Recipe
from pe_research.training.settings import Member

LENGTHS = range(1, 41)


class Workload(NamedTuple):
    task: str
    encoding: str
    released_encoding: str

    def config(self) -> dict[str, Any]:
        """The defaults of everything else are the study's."""
        return {"task": self.task, "encoding": self.encoding}

    def recipe(self) -> Recipe:
        return expand(self.config()).runs[0].recipe()


WORKLOADS = [
    Workload(
        "missing_duplicate_string",
        "randomized(per_layer=True, distances=True, clamp_right=True)+transformer_xl",
        "NOISY_RELATIVE",
    ),
    Workload("reverse_string", "randomized(per_layer=True)+rope", "NOISY_ROTARY"),
    Workload("binary_addition", "sinusoidal", "SIN_COS"),
]


def members(count: int, decay: float = 0.0) -> Member:
    values = (np.full(count, value, np.float32) for value in (1e-3, decay, 1.0))
    return Member(np.arange(count, dtype=np.int32), *values)


def useful_flops(recipe: Recipe, length: int) -> float:
    """The matrix products that a step needs, forward and backward.

    It leaves out padding, the encoding's own products, and rows of the last layer that no answer
    depends on.
    """
    model = recipe.model_settings
    tokens, answers = recipe.tokens(length), recipe.answer_slots(length)
    keys_and_values = model.layers * tokens * 2 * model.width**2
    per_query = (2 + 2 * model.mlp_ratio) * model.width**2 + 2 * tokens * model.width
    multiplications = keys_and_values + ((model.layers - 1) * tokens + answers) * per_query
    return 2 * 3 * recipe.train.batch_size * multiplications
