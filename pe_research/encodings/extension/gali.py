"""GALI: past L, early tokens get fractional positions, and their logits are interpolated.

The first L queries are unchanged, and the rest come in chunks. For a chunk that ends at length e, g
= ceil((e - window) / (L - window)) and u = ceil((e - L) / (g - 1)). The last L - u tokens are at
positions u..L-1, and each earlier token t at t / g. A query's position is rounded up. At a
fractional distance the logit lies on the line between those at the two whole ones, and gains
Gaussian noise of deviation (i - j) / e. Checked, without the noise, against the authors' code.

Chunks start at L and the last ends at n, in decoding as in a full pass. The authors make each
generated token a chunk, which is `chunk=1` here. The defaults are L/2 for the chunk and L/16 for
the window; theirs are 3000 and 128.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pe_research.core import (
    Context,
    Count,
    Dims,
    Keys,
    Params,
    Queries,
    Scores,
    Setup,
    UsageError,
    derive,
)
from pe_research.encodings.extension.remapping import Remapping
from pe_research.encodings.extension.scales import require_token_positions


def interpolated_prefix(
    end: Int[Array, "Q"], length: int, window: int
) -> tuple[Int[Array, "Q"], Int[Array, "Q"]]:
    """g, and how many tokens are at t / g, for chunks that end at `end`, which is L or more."""
    group = -((window - end) // (length - window))
    shared = -((length - end) // jnp.maximum(group - 1, 1))
    return group, end - length + shared


def _noise(ctx: Context) -> Scores:
    """Standard normal. Each row has its own key, so query blocks and decoding draw the same."""

    def row(head: Array, slot: Array) -> Float[Array, "K"]:
        key = derive(ctx.example_key, "gali", ctx.layer or 0, head, slot)
        return jax.random.normal(key, ctx.keys.index.shape)

    rows = jax.vmap(row, (None, 0))
    return jax.vmap(rows, (0, None))(jnp.arange(ctx.dims.heads), ctx.queries.index)


@dataclasses.dataclass(frozen=True)
class Gali(Remapping):
    """Fits long inputs into RoPE's trained distances by interpolating logits."""

    name = "gali"
    paper = "Li et al. 2025, arXiv 2502.02659"
    evidence = "authors' code"

    chunk: Count | None = None
    window: Count | None = None
    noise: bool = True

    def sizes(self, dims: Dims) -> tuple[int, int, int]:
        """L, the chunk and the window."""
        length = dims.original_length
        return length, self.chunk or max(length // 2, 1), self.window or max(length // 16, 1)

    def check(self, setup: Setup) -> None:
        require_token_positions(self.name, setup)
        super().check(setup)
        length, _, window = self.sizes(setup.dims)
        if window >= length:
            raise UsageError(
                f"gali's window ({window}) must be below the {length} tokens of training. Lower it."
            )

    def chunk_ends(self, ctx: Context) -> Int[Array, "Q"]:
        length, chunk, _ = self.sizes(ctx.dims)
        chunks = jnp.maximum((ctx.queries.index - length) // chunk + 1, 0)
        return jnp.maximum(jnp.minimum(length + chunks * chunk, ctx.final_length), length)

    def dot(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        length, chunk, window = self.sizes(ctx.dims)
        product, end = super().dot, self.chunk_ends(ctx)
        group, prefix = interpolated_prefix(end, length, window)
        i, j = ctx.queries.index, ctx.keys.index
        position = jnp.where(i < prefix, -(-i // group), i - end + length)
        far_q = self.rotated_by(q, (position - i)[:, None], ctx.dims)
        is_far = j < prefix[:, None]

        def with_group(_: Array, so_far: tuple[Scores, Array]) -> tuple[Scores, Array]:
            logits, g = so_far
            # A logit is linear in its key, so blend the keys at the whole positions around t / g.
            below, above = (self.rotated_by(k, (j // g + n - j)[:, None], ctx.dims) for n in (0, 1))
            share = (j % g / g)[:, None, None]
            far = product(params, far_q, ((1 - share) * below + share * above).astype(k.dtype), ctx)
            following = jnp.where(group > g, group, group[-1]).min()
            return jnp.where(is_far & (group == g)[:, None], far, logits), following

        # Keys differ only by g, of which consecutive rows have few values.
        most = min(-(-(len(q) - 1) // chunk), (len(q) + chunk) // (length - window) + 1) + 1
        logits, _ = jax.lax.fori_loop(0, most, with_group, (product(params, q, k, ctx), group[0]))
        if not (self.noise and ctx.random_positions):
            return logits
        is_between = is_far & (j % group[:, None] > 0)
        return logits + is_between * (i[:, None] - j) / end[:, None] * _noise(ctx)
