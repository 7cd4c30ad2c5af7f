"""Transformer-XL's relative encoding: logit = ((q + u).k + (q + w).r) / sqrt(Dh).

r is the sinusoid of i - j, at model width, projected and split into heads. As in the
randomized-encodings study, which calls it "relative", u and w belong to each layer and the
sinusoids get no dropout. The authors share u and w among layers, as `shared` does, and have
`dropout`, with one mask for each distance. The study takes the sinusoid of j - i, which is the same
model with the projection's sine rows negated.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_research.core import (
    Context,
    Count,
    Dims,
    Encoding,
    Keys,
    Params,
    Positive,
    Queries,
    Scores,
    Setup,
    derive,
)
from pe_research.core.options import Rate
from pe_research.encodings.sequence.sinusoidal import require_width, sinusoid

# Up to this many keys, a vector for each pair is quicker, since a whole batch shares them.
_LONG = 128


def kept_channels(
    key: PRNGKeyArray, distance: Float[Array, "Q K"], width: int, rate: float
) -> Bool[Array, "Q K width"]:
    """A dropout mask that pairs at the same distance share, whichever rows are being computed."""
    labels = jnp.where(distance == 0, 0, jax.lax.bitcast_convert_type(distance, jnp.uint32))
    draw = jax.vmap(jax.vmap(lambda n: jax.random.bernoulli(derive(key, n), 1 - rate, (width,))))
    return draw(labels)


@dataclasses.dataclass(frozen=True)
class TransformerXL(Encoding):
    """Scores each query against a learned projection of the distance's sinusoid."""

    name = "transformer_xl"
    paper = "Dai et al. 2019, arXiv 1901.02860"
    evidence = "authors' code"
    reads = ("distance",)
    shift_invariant = True

    base: Positive = 10_000.0
    max_distance: Count | None = None
    shared: bool = False
    dropout: Rate = 0.0

    def check(self, setup: Setup) -> None:
        require_width(self.name, setup, 2)

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        return self._init_biases(key, dims) if self.shared else {}

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        projection_key, bias_key = jax.random.split(key)
        shape = (dims.width, dims.heads, dims.head_width)
        projection = jax.random.truncated_normal(projection_key, -2, 2, shape)
        biases = {} if self.shared else self._init_biases(bias_key, dims)
        return {"projection": projection / math.sqrt(dims.width), **biases}

    def bias(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        is_plain = not (ctx.has_own_distances or self.max_distance or (self.dropout and ctx.train))
        compute = self._by_angle_sum if is_plain and len(k) > _LONG else self._by_pair
        by_position = compute(params["projection"], q + params["w"], ctx)
        by_content = jnp.einsum("hd,khd->hk", params["u"], k)[:, None]
        return (by_position + by_content) / math.sqrt(ctx.dims.head_width)

    def _by_angle_sum(self, projection: Float[Array, "D H Dh"], q: Queries, ctx: Context) -> Scores:
        """Expands sin(i - j) and cos(i - j), so that no array has a vector for each pair."""
        table = sinusoid(ctx.keys.pos[:, 0], len(projection), self.base)
        sin, cos = jnp.split(ctx.select(table)[:, None], 2, axis=-1)
        a, b = jnp.split(jnp.einsum("qhd,ehd->qhe", q, projection), 2, axis=-1)
        rotated = jnp.concatenate([b * sin - a * cos, a * sin + b * cos], axis=-1)
        return rotated.swapaxes(0, 1) @ table.T

    def _by_pair(self, projection: Float[Array, "D H Dh"], q: Queries, ctx: Context) -> Scores:
        distance = ctx.distance[..., 0]
        if self.max_distance is not None:
            distance = jnp.clip(distance, -self.max_distance, self.max_distance)
        # r depends on no token, so under vmap a batch computes it once.
        table = sinusoid(distance, len(projection), self.base)
        if self.dropout and ctx.train:
            kept = kept_channels(
                derive(ctx.key, self.name), distance, table.shape[-1], self.dropout
            )
            table = table * kept / (1 - self.dropout)
        r = jnp.einsum("qke,ehd->hqkd", table, projection)
        return jnp.einsum("qhd,hqkd->hqk", q, r)

    def _init_biases(self, key: PRNGKeyArray, dims: Dims) -> Params:
        u, w = 0.02 * jax.random.normal(key, (2, dims.heads, dims.head_width))
        return {"u": u, "w": w}
