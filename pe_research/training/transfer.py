"""Trained weights in a model with another encoding, length or task."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from pe_research.core import make_key
from pe_research.core.caching import digest
from pe_research.models import Weights
from pe_research.training.recipe import Recipe


class PretrainInfo(NamedTuple):
    """What fine-tuning must know of a model beside its settings, though its data has gone."""

    vocabulary: str
    tokens: int  # Of its pretraining.
    grid: Sequence[int] | None  # That its tables are laid out on.


def pretrain_info(recipe: Recipe) -> PretrainInfo:
    dims = recipe.model.dims
    tokens = dims.pretrain_tokens or dims.train_tokens
    return PretrainInfo(digest(recipe.vocabulary), tokens, dims.train_grid)


def carried_over(trained: Weights, recipe: Recipe, seeds: Sequence[int]) -> Weights:
    """Stacked weights for `recipe`: the trained ones, and new ones for parts that it adds."""
    init = jax.jit(
        lambda seed: recipe.encoding.init_all(make_key(seed, "added"), recipe.model.dims)
    )
    return with_encoding(trained, jax.tree.map(lambda *arrays: np.stack(arrays), *map(init, seeds)))


def with_encoding(trained: Weights, fresh: Weights) -> Weights:
    """`trained` with another encoding's parameters, of which only the new come from `fresh`."""
    old = trained["encoding"]
    encoding = {
        layer: {name: old[layer].get(name, new) for name, new in params.items()}
        for layer, params in fresh.items()
    }
    return {**trained, "encoding": encoding}
