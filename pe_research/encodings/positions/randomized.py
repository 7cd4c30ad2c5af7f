"""Randomized positions: n tokens get a sorted random subset of 0..max_position-1.

Positions are drawn in training and at test time alike. n counts the prompt and every answer slot,
never padding, so in a decoder it is known before decoding starts. By default one draw serves a
batch and all layers. The options, with what the released code of the study does:

- `per_example`: a draw for each example. The study never does this.
- `per_layer`: a draw for each layer. The study does so for RoPE, ALiBi and Transformer-XL.
- `distances`: relative methods get n-1 sorted distances from 1..max_position-1, the m-th for every
  pair of tokens m apart. The study does so for ALiBi and Transformer-XL.
- `clamp_right`: a defect of the study's Transformer-XL, which indexes past the end of its table.
  The token itself and all keys to its right appear max_position-1 to the right, and a key at
  distance d to the left appears max_position-d to the right.
- `sort=False`: the draws stay in random order, so they tell tokens apart and say nothing of their
  order. The released code always sorts; this is for ablations.

On a grid, by our extension, the rows and the columns each get a sorted draw, and a class token
stays at 0. A side is far shorter than a sequence, so lower `max_position` to suit the largest.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from pe_research.core import Context, Encoding, Params, Setup, Size, UsageError, derive
from pe_research.core.options import Natural, convert
from pe_research.encodings.positions.scheme import on_axis


def subset(key: PRNGKeyArray, count: ArrayLike, below: int, size: int) -> Int[Array, "size"]:
    """`count` distinct integers from 0..below-1, then filler. `size` changes no draw."""
    _, chosen = jax.lax.top_k(jax.random.uniform(key, (below,)), min(size, below))
    chosen = jnp.pad(chosen, (0, size - len(chosen)))
    return jnp.where(jnp.arange(size) < count, chosen, below - 1)


def sorted_subset(key: PRNGKeyArray, count: ArrayLike, below: int, size: int) -> Int[Array, "size"]:
    """`subset` in rising order. A traced `count` cannot be checked against `below` and `size`."""
    below, size = convert(below, Size, "below"), convert(size, Size, "size")
    if not isinstance(count, jax.core.Tracer):
        count = convert(np.asarray(count), Natural, "count")
        if count > min(below, size):
            raise UsageError(
                f"Cannot draw {count} distinct integers below {below} into an array of size "
                f"{size}. Lower count, or raise the others."
            )
    return jnp.sort(subset(key, count, below, size))


def _sides(ctx: Context) -> list[tuple[Int[Array, ""] | int, int]]:
    """For each axis, the number of positions and a bound on it that is known when compiling."""
    return [(side, side) for side in ctx.grid] if ctx.grid else [(ctx.length, len(ctx.keys.index))]


@dataclasses.dataclass(frozen=True)
class Randomized(Encoding):
    """Shows another encoding a sorted random subset of a longer range of positions."""

    name = "randomized"
    paper = "Ruoss et al. 2023, arXiv 2305.16843"
    evidence = "authors' code"
    reads = ()
    works_on = ("sequences", "grids")

    max_position: Size = 2048
    per_example: bool = False
    per_layer: bool = False
    distances: bool = False
    clamp_right: bool = False
    sort: bool = True

    def check(self, setup: Setup) -> None:
        if setup.span > self.max_position:
            raise UsageError(
                f"randomized cannot draw {setup.span} distinct positions below max_position="
                f"{self.max_position}. Raise it to {setup.span} or more, or use shorter lengths."
            )
        if setup.grid and self.clamp_right:
            raise UsageError("randomized's clamp_right is a defect of sequences only. Remove it.")
        if not setup.in_order:
            raise UsageError("randomized replaces all positions. Write it before any other scheme.")
        read = {reading for partner in setup.partners for reading in partner.reads}
        for option, readings, who in [
            ("per_layer", {"layer_pos", "distance"}, "acts in every layer, such as rope"),
            ("distances", {"distance"}, "reads distances, such as alibi"),
            ("clamp_right", {"distance"}, "reads distances, such as transformer_xl"),
        ]:
            if getattr(self, option) and not read & readings:
                raise UsageError(
                    f"randomized({option}=True) would have no effect here: it needs an encoding "
                    f"that {who}. Remove the option."
                )

    def shows(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, span=self.max_position, rising=setup.rising and self.sort)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        if not ctx.random_positions:
            return pos
        shown = []
        for axis, (count, size) in enumerate(_sides(ctx)):
            key, rank = self._key(on_axis("positions", axis), ctx), pos[:, axis]
            drawn = self._draw(key, count, self.max_position, size)
            # `pos` says which draw a token gets. Where there is none, NaN is safer than a clamp.
            exists = (rank >= 0) & (rank < count) & (count <= self.max_position)
            shown.append(jnp.where(exists, drawn[rank.astype(int)], jnp.nan))
        return jnp.where(ctx.is_patch[:, None], jnp.stack(shown, axis=-1), 0)

    def pairwise(
        self, params: Params, distance: Float[Array, "Q K A"], ctx: Context
    ) -> Float[Array, "Q K A"]:
        if self.distances and ctx.random_positions and self.max_position > 1:
            apart, lengths = ctx.queries.coords[:, None] - ctx.keys.coords, []
            for axis, (count, size) in enumerate(_sides(ctx)):
                key = self._key(on_axis("distances", axis), ctx)
                drawn = 1 + self._draw(key, count - 1, self.max_position - 1, size)
                lengths.append(drawn[jnp.abs(apart[..., axis]).astype(int) - 1])
            distance = jnp.sign(apart) * jnp.stack(lengths, axis=-1)
        if self.clamp_right:
            distance = jnp.maximum(distance, 1) - self.max_position
        return distance

    def _draw(
        self, key: PRNGKeyArray, count: ArrayLike, below: int, size: int
    ) -> Int[Array, "size"]:
        drawn = subset(key, count, below, size)
        return jnp.sort(drawn) if self.sort else drawn

    def _key(self, purpose: str, ctx: Context) -> PRNGKeyArray:
        key = derive(ctx.example_key if self.per_example else ctx.key, self.name, purpose)
        return derive(key, ctx.layer) if self.per_layer and ctx.layer is not None else key
