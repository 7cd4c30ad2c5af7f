"""What one pass over one example holds. Under `jit`, only the arrays that are taken are computed.

L is the number of layers that have the array, and Q that of the tokens in `rows`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pe_research.core import Context, Example
from pe_research.core.attention import Call, stages
from pe_research.core.taps import Point
from pe_research.models import Model, Weights
from pe_research.models.ensemble import ensemble_in, with_shared

PUBLIC = ("coords", "stream", "q", "k", "v", "logits", "attention", "attention_output", "neurons")
Rows = Int[Array, "Q"]


def tapped(
    model: Model, weights: Weights, example: Example, ctx: Context, **changes: Callable[[Any], Any]
) -> dict[Point, list[Any]]:
    """`Model.record`. Of an ensemble, it runs the first member."""
    if ensemble := ensemble_in(model.encoding):
        first = {name: values[0] for name, values in ensemble.members(model.dims).items()}
        weights = with_shared(weights, ensemble, first)
    return model.record(weights, example, ctx, **changes)


def _input_count(call: Call) -> int:
    """A decoder predicts nothing from its last slot, so nothing there was trained."""
    return len(call.k) - call.ctx.dims.causal


def activations(
    model: Model,
    weights: Weights,
    example: Example,
    ctx: Context,
    rows: Rows | None = None,
    **changes: Callable[[Any], Any],
) -> dict[str, Array]:
    """Arrays by layer, in float32, for an example with no padding. Keys are never left out."""
    seen = tapped(model, weights, example, ctx, **changes)
    calls: list[Call] = seen["attention"]
    count = len(seen["stream"][0]) - ctx.dims.causal
    rows = jnp.arange(count) if rows is None else rows
    layers = [attention_of(call, rows) for call in calls]
    found = dict.fromkeys(PUBLIC, jnp.zeros(0))
    found |= jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers) if layers else {}
    point: Point
    for point in ("stream", "attention_output", "neurons"):
        if seen[point]:
            found[point] = jnp.stack(seen[point])[:, rows].astype(jnp.float32)
    # The encoding may have put the layers on another grid.
    return found | {"coords": (calls[0].ctx if calls else ctx).keys.coords[:count]}


def attention_of(call: Call, rows: Rows) -> dict[str, Array]:
    """One layer's vectors, as (tokens, H, Dh), and its scores, as (H, Q, K)."""
    count, width = _input_count(call), call.ctx.dims.head_width

    def of_row(row: Int[Array, ""]) -> dict[str, Array]:
        found = stages(call.row(row))
        scores = {"product": found.product, "bias": found.bias, "attention": found.weights}
        encoding, params, q, _, _, ctx = found.hooked
        scores["unbiased"] = encoding.logits(params, found.product, q, ctx)
        scores |= {"visible": ctx.visible, "logits": jnp.where(ctx.visible, found.logits, -jnp.inf)}
        shape = found.weights.shape
        return {name: jnp.broadcast_to(a, shape)[:, 0, :count] for name, a in scores.items()}

    hooked = stages(call).hooked
    vectors = {"q": call.q[rows], "k": call.k[:count], "v": call.v[:count]}
    vectors |= {"hooked_q": hooked.q[rows, :, :width], "hooked_k": hooked.k[:count, :, :width]}
    vectors = {name: a.astype(jnp.float32) for name, a in vectors.items()}
    return vectors | jax.vmap(of_row, out_axes=1)(rows)
