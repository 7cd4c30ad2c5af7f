"""Random float sampling: positions are real numbers from one fixed range, whatever the length.

The abstract gives only the continuous random draws. Sorting them and the rule for tests follow
second-hand summaries of the paper; `scale` and the number and sharing of draws are ours.

Let m be the larger of the example's length n and the longest training length. Training sorts m
uniform draws from [0, scale) and uses the first n. Tests put token t at scale * (t + 1/2) / m,
close to its mean in training. With `fill_range`, training sorts only n draws, so that short
examples span the whole range there, though not in tests. One draw serves a batch unless
`per_example` is set. n counts every answer slot, so it is known before decoding starts.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from pe_research.core import Context, Params, Setup, Size, derive
from pe_research.encodings.positions.scheme import FirstScheme, is_drawing


def sorted_fractions(key: PRNGKeyArray, count: ArrayLike, size: int) -> Float[Array, "size"]:
    """`count` uniform draws from [0, 1) in order, then ones. `size` changes no draw."""
    return jnp.sort(jnp.where(jnp.arange(size) < count, jax.random.uniform(key, (size,)), 1))


@dataclasses.dataclass(frozen=True)
class RandomFloat(FirstScheme):
    """Trains on sorted random real positions, and tests on an even grid over the same range."""

    name = "random_float"
    paper = "Shimizu et al. 2026, arXiv 2602.14050"
    evidence = "abstract"

    scale: Size = 100
    fill_range: bool = False
    per_example: bool = False

    def shows(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, span=self.scale, whole_numbers=False)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        count = jnp.maximum(ctx.length, ctx.dims.train_tokens)
        if not is_drawing(ctx):
            return self.scale * (pos + 0.5) / count
        key = derive(ctx.example_key if self.per_example else ctx.key, self.name)
        size = max(len(pos), ctx.dims.train_tokens)
        drawn = sorted_fractions(key, ctx.length if self.fill_range else count, size)
        return self.scale * drawn[pos.astype(int)]
