"""Sigma-GPT: generation in any order, by telling each step which position it is to predict.

A slot's input gains [e(its own position), e(the next slot's position)]. e has D/2 interleaved
sines and cosines with frequencies base^(-2m/D): the authors' exponent divides by the full width.
Training shuffles each example's answer and leaves its prompt in order, where the authors shuffle
whole sequences. Evaluation goes left to right.

The options follow the authors' text model. With `table_size`, e is one learned table of width D/2,
which starts as `learned` does. With `curriculum_steps`, the chance that an example is shuffled
rises linearly from 0 to 1 over that many steps; the authors spread the rise over all of training.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import (
    Context,
    Count,
    Dims,
    Encoding,
    Example,
    Params,
    Positive,
    Setup,
    Size,
    derive,
)
from pe_research.core.options import refuse_options
from pe_research.encodings.refusals import require_table
from pe_research.encodings.sequence.learned import look_up
from pe_research.encodings.sequence.sinusoidal import require_width, sinusoid


def double_sinusoid(
    read: Float[Array, "T"], predicted: Float[Array, "T"], width: int, base: float = 100_000.0
) -> Float[Array, "T width"]:
    """The input term of steps that read one position and predict another."""
    both = jnp.stack([read, predicted], axis=-1)
    return sinusoid(both, width // 2, math.sqrt(base), "interleaved").reshape(-1, width)


@dataclasses.dataclass(frozen=True)
class SigmaGpt(Encoding):
    """Trains on answers in random order, encoding both the position read and the one predicted."""

    name = "sigma_gpt"
    paper = "Pannatier et al. 2024, arXiv 2404.09562"
    evidence = "authors' code"
    causal_only = True
    reads = ("input_pos",)

    base: Positive = 100_000.0
    table_size: Size | None = None
    curriculum_steps: Count | None = None

    def check(self, setup: Setup) -> None:
        require_width(self.name, setup, 2 if self.table_size else 4)
        if self.table_size:
            refuse_options(self, ("base",), "with a table")
            require_table(self, "table_size", setup)

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        if self.table_size is None:
            return {}
        shape = (self.table_size, dims.width // 2)
        return {"table": jax.random.truncated_normal(key, -2, 2, shape)}

    def example(self, example: Example, ctx: Context) -> Example:
        index = ctx.keys.index
        draw = jax.random.uniform(derive(ctx.example_key, self.name), index.shape)
        if self.curriculum_steps:
            coin = jax.random.uniform(derive(ctx.example_key, self.name, "curriculum"))
            # The sort is stable, so equal draws leave the answer in order.
            draw = jnp.where(coin * self.curriculum_steps < ctx.step, draw, 0)
        # The prompt and any given tokens sort below every draw, and padding above.
        rank = jnp.where(example.is_known, -1.0, jnp.where(example.is_answer, draw, 2.0))
        return example.reordered(jnp.argsort(rank))

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        pos = ctx.keys.pos[:, 0]
        # The last token predicts nothing.
        following = jnp.where(ctx.keys.index + 1 < ctx.length, jnp.roll(pos, -1), 0)
        read, predicted = ctx.select(pos), ctx.select(following)
        if self.table_size is None:
            return x + double_sinusoid(read, predicted, x.shape[-1], self.base)
        return x + jnp.concatenate([look_up(params["table"], p) for p in (read, predicted)], -1)
