"""The pattern that zero padding leaves in a convolution (Lin et al. 2022, arXiv 2206.01202)."""

import jax.numpy as jnp
from jaxtyping import Array

from pe_research.core import Context, Example
from pe_research.inspection.activations import tapped
from pe_research.inspection.charts import Heat, tidy
from pe_research.inspection.diagnostics.subject import Subject, finite, listed, require
from pe_research.inspection.page import Finding
from pe_research.models import Model, Weights


def padding_pattern(
    model: Model, weights: Weights, example: Example, ctx: Context
) -> dict[str, Array]:
    """By layer, row and column, how far `block` on a crop is from `block` on the whole."""
    seen, patterns = tapped(model, weights, example, ctx), []
    for call, x in zip(seen["attention"], seen["stream"][:-1], strict=True):
        whole, x = call.ctx, x.astype(jnp.float32)
        inner = tuple(slice(side // 4, side - side // 4) for side in whole.grid)
        crop = whole.to_grid(x)[inner]
        small = whole.with_grid(crop.shape[:-1])
        padded = small.to_grid(call.encoding.block(call.params, small.from_grid(crop), small))
        real = whole.to_grid(call.encoding.block(call.params, x, whole))[inner]
        patterns.append(abs(real - padded).mean(-1))
    return {"pattern": jnp.stack(patterns)}


def ppp(subject: Subject) -> Finding:
    reader = subject.reader
    require(
        reader.grid and subject.overrides("block"),
        "It is for a convolution between a ViT's blocks.",
    )
    require(min(reader.grid or ()) >= 4, "It needs 4 patches a side. Inspect a higher resolution.")
    pattern = finite(reader.read(padding_pattern, reader.examples, subject.few))["pattern"].mean(0)
    table = tidy({"difference": pattern}, layer=None, row=None, column=None)
    return Finding(
        "The position pattern from padding. The convolution before each layer is run on the middle "
        "half of the grid, with zeros around it, and on the whole grid. Their mean absolute "
        "difference is all that it can know of absolute position. A convolution that reaches "
        "further than a quarter of the grid meets zeros both times, and is underrated. Only the "
        "paper's abstract was available.",
        {"": Heat(table, "column", "row", value="difference", across="layer")},
        f"Mean difference: {listed(subject.layer_names, pattern.mean((1, 2)), '.3f')}.",
    )
