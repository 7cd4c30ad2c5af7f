"""Pos2Distill: distills the answers given with the fact at a good position into other positions.

Each example is read with its most relevant item swapped into the `best` position, and into `places`
random ones. With KL_p the divergence from the first's answer at position p, the loss has the mean
of u_p KL_p, where u = P softmax(KL) takes no gradient. That is the authors' weighting, for a batch
of one example's variants. It is meant for fine-tuning, and changes nothing at test time.

Their teacher is a frozen copy, which also holds the student steady at the good position. Here it is
the model itself, with no gradient, and the task's own loss at the good position holds it steady.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Count, derive
from pe_research.core.extension import Answer, Teaching
from pe_research.encodings.remedies.items import Items, relevance, with_items


@dataclasses.dataclass(frozen=True)
class Pos2Distill(Teaching):
    """Trains the model to answer at every depth as it does at its best one."""

    name = "pos2distill"
    paper = "Wang et al. 2025, arXiv 2508.15709"
    evidence = "authors' code"
    reads = ()
    needs_tags = ("item", "relevance")
    shift_invariant = True

    best: Literal["first", "last"] = "first"
    places: Count = 2

    def training_loss(self, ctx: Context, answer: Answer) -> Float[Array, ""]:
        total, index, fact = Items.of(ctx).total, ctx.keys.index, jnp.argmax(relevance(ctx))

        def with_fact_in(position: Array) -> tuple[Array, Array]:
            source = jnp.where(index == position, fact, jnp.where(index == fact, position, index))
            return answer(with_items(ctx, source))

        loss, taught = with_fact_in(jnp.asarray(0 if self.best == "first" else total - 1))
        taught = jax.lax.stop_gradient(taught)
        positions = jax.random.randint(derive(ctx.example_key, "places"), (self.places,), 0, total)
        _, learned = jax.vmap(with_fact_in)(positions)
        counted = jnp.maximum(jnp.sum(taught.any(-1)), 1)
        divergence = (jnp.exp(taught) * (taught - learned)).sum((1, 2)) / counted
        return loss + jax.lax.stop_gradient(jax.nn.softmax(divergence)) @ divergence
