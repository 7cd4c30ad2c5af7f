"""Which parameters `train.only` leaves to be trained."""

import re
from typing import Any

import jax

from pe_research.core import UsageError, make_key
from pe_research.errors import unknown
from pe_research.models import Weights
from pe_research.training.recipe import Recipe

# The names of each group's layers. A block's own layer joins a group by how its name begins.
_LAYERS = {
    "embedding": "embedding|patch|class_token|input",
    "norm": r"(\w+_)?norm\w*",
    "attention": r"query|key|value|out|delta\w*|attention\w*",
    "mlp": r"mlp\w*",
    "head": "head",
}


def _group(path: tuple[Any, ...]) -> str:
    """A parameter of the encoding belongs to its part."""
    names = [entry.key for entry in path]
    if names[0] == "encoding":
        return names[-1].partition(".")[0]
    if known := [g for name in names for g, own in _LAYERS.items() if re.fullmatch(own, name)]:
        return known[0]
    if re.fullmatch(r"block\d+/(kernel|bias)", "/".join(names)):  # A field's hidden layer.
        return "mlp"
    raise UsageError(
        f"train.only cannot tell which group the parameter {'/'.join(names)} is in. Begin its "
        "layer's name with attention, mlp or norm, or remove train.only."
    )


def unless_frozen(recipe: Recipe, free: Weights, frozen: Weights) -> Weights:
    """The parameters that are trained from `free`, and the others from `frozen`."""
    if not (only := recipe.train.only):
        return free
    return jax.tree.map_with_path(lambda path, a, b: a if _group(path) in only else b, free, frozen)


def require_groups(recipe: Recipe) -> None:
    """Refuses a name in `train.only` that would train nothing."""
    if not recipe.train.only:
        return
    weights = jax.eval_shape(lambda: recipe.model.init(make_key(0)))
    paths = [path for path, _ in jax.tree.leaves_with_path(weights)]
    groups = {_group(path) for path in paths if path[-1].key not in recipe.encoding.no_gradient}
    if absent := set(recipe.train.only) - groups:
        raise unknown(f"parameters of {recipe.encoding.spec} in train.only:", min(absent), groups)
