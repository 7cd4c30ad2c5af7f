"""Calibrated attention: an item's relevance is its attention less that of a dummy in its position.

Both are the attention weight from the last prompt token, as a mean over the item's tokens, heads
and layers. In the later half of the layers, or in `layers`, the answer's rows multiply the
attention weights of item n by softmax(relevance / temperature)[n] over its measured attention, and
keep the items' total weight. The dummy is the prompt's least relevant item, and takes one more pass
for each position. The paper was read at second hand, and its temperature is unconfirmed.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pe_research.core import Context, Params, Positive, Queries, Scores
from pe_research.core.extension import Attention, Rereading
from pe_research.encodings.remedies.items import Items, is_answering, relevance, with_items

_TAG = "calibration"
_TINY = 1e-30


@dataclasses.dataclass(frozen=True)
class FoundInTheMiddle(Rereading):
    """Subtracts from each item the attention that its position alone would get."""

    name = "found_in_the_middle"
    paper = "Hsieh et al. 2024, arXiv 2406.16008"
    evidence = "paper"
    reads = ()
    needs_tags = ("item", "relevance")
    shift_invariant = True

    temperature: Positive = 5e-5

    def reread(self, ctx: Context, attention: Attention) -> Context:
        items, positions = Items.of(ctx), ctx.keys.index
        dummy = jnp.argmin(jnp.where(positions < items.total, relevance(ctx), jnp.inf))

        def with_dummy(position: Array, found: Array) -> Array:
            changed = with_items(ctx, jnp.where(positions == position, dummy, positions))
            return found.at[position].set(items.means(attention(changed).mean(0))[position])

        measured = items.means(attention(ctx).mean(0))
        by_position = jax.lax.fori_loop(0, items.total, with_dummy, jnp.zeros_like(measured))
        shares = jax.nn.log_softmax(
            (measured - by_position) / self.temperature, where=positions < items.total
        )
        factor = (shares - jnp.log(measured + _TINY))[items.number.clip(0)]
        return ctx.with_keys(tags=ctx.keys.tags | {_TAG: jnp.where(items.inside, factor, 0)})

    def logits(self, params: Params, logits: Scores, q: Queries, ctx: Context) -> Scores:
        is_early = not self.layers and (ctx.layer or 0) < ctx.dims.layers // 2
        if is_early or _TAG not in ctx.keys.tags:
            return logits
        changed = is_answering(ctx)[:, None] & Items.of(ctx).inside & ctx.visible

        def total(scores: Scores) -> Scores:
            return jax.nn.logsumexp(jnp.where(changed, scores, -1e30), -1, keepdims=True)

        new = logits + ctx.keys.tags[_TAG]
        return jnp.where(changed, new - total(new) + total(logits), logits)
