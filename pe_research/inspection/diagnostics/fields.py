"""What a coordinate network has learned, and what its input features allow."""

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from pe_research.core import Context, Example, make_key
from pe_research.core.composition import params_of, parts_of
from pe_research.encodings.fields.features import InputFeatures
from pe_research.inspection.charts import Finding, Heat, Lines, tidy
from pe_research.inspection.diagnostics.subject import Subject, finite, require
from pe_research.training.modalities.fields import FieldRecipe, point_example

_MOST_SIDE = 256


def stable_rank(features: Float[np.ndarray, "N F"]) -> float:
    squares = np.linalg.svd(features, compute_uv=False) ** 2
    return float(squares.sum() / squares[0])


def _on_a_slice(subject: Subject, axes: int) -> tuple[tuple[int, ...], Example, Context]:
    """The points of the grid along its first `axes`. On the others they are in the middle."""
    recipe = subject.reader.recipe
    assert isinstance(recipe, FieldRecipe)
    grid = [min(side, _MOST_SIDE) for side in recipe.grid(subject.reader.size)]
    cells = [np.arange(side) if n < axes else [side // 2] for n, side in enumerate(grid)]
    points = (np.stack(np.meshgrid(*cells, indexing="ij"), -1).reshape(-1, len(grid)) + 0.5) / grid
    example = jax.jit(lambda at: point_example(recipe.task, at))(points.astype(np.float32))
    ctx = Context.of(example, recipe.model.dims, key=make_key(0), example_key=make_key(1))
    return tuple(grid[:axes]), example, ctx


def fitted_field(subject: Subject) -> Finding:
    grid, example, ctx = _on_a_slice(subject, 2)
    fitted = np.asarray(subject.reader.model.logits(subject.reader.weights, example, ctx, 0))
    fitted = finite({"values": fitted})["values"].clip(0, 1)
    values = np.array([example.values, fitted]).mean(-1).reshape(2, *grid)
    caption = "The true field and the model's, as a mean over channels."
    if len(grid) == 1:
        table = tidy({"value": values}, field=["true", "fitted"], point=None)
        return Finding(
            caption, {"": Lines(table, "point", "value", line="field", references=("true",))}
        )
    table = tidy({"value": values}, field=["true", "fitted"], row=None, column=None)
    chart = Heat(table, "column", "row", value="value", across="field")
    return Finding(f"{caption} Any third axis is held in the middle.", {"": chart})


def distance_preservation(subject: Subject) -> Finding:
    encoding = subject.reader.model.encoding
    parts = parts_of(encoding, InputFeatures)
    require(parts, "The encoding gives the first layer no features of its own.")
    params = params_of(parts[-1], subject.reader.weights["encoding"]["shared"])
    features = np.asarray(parts[-1].features(params, _on_a_slice(subject, 1)[2]), float)
    # Along one axis, the features of the others are constant, and would hide the rest.
    features = features[:, np.ptp(features, axis=0) > 0]
    unit = features / np.linalg.norm(features, axis=-1, keepdims=True)
    cosines = unit @ unit.T
    apart = np.arange(len(unit) // 2 + 1)
    table = pd.DataFrame(
        {"points_apart": apart, "cosine": [cosines.diagonal(n).mean() for n in apart]}
    )
    return Finding(
        "The cosine of the input features of two points on a line along the first axis (Zheng et "
        "al. 2021). If it falls slowly, values between training points follow their neighbours. If "
        "the features' stable rank is high, the training points can be told apart.",
        {"": Lines(table, "points_apart", "cosine")},
        f"Stable rank: {stable_rank(features):.1f}, for {len(features)} points.",
    )
