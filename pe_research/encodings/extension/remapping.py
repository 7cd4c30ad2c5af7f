"""What the extensions that give RoPE other distances share."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.core import Context, Dims, Keys, Params, Queries, Scores, Setup
from pe_research.encodings.extension.rotary import RopeExtension
from pe_research.encodings.refusals import refuse_partners
from pe_research.encodings.sequence.rope import rotate_pairs

# The positions of queries and of keys, for all pairs of channels alike or for each.
Positions = tuple[Float[Array, "Q #M"], Float[Array, "K #M"]]


@dataclasses.dataclass(frozen=True)
class Remapping(RopeExtension):
    """Rotates q and k again inside `dot`, so that a key's position may depend on the query."""

    causal_only = True

    def check(self, setup: Setup) -> None:
        setup.require_rising(self.name)
        super().check(setup)
        _, *later = itertools.dropwhile(lambda part: part != self.rope, setup.partners)
        reason = f"it changes q and k between rope and {self.name}"
        refuse_partners(self, dataclasses.replace(setup, partners=tuple(later)), ("qkv",), reason)

    def rotated_by(self, x: Keys, by: Float[Array, "T #M"], dims: Dims) -> Keys:
        """`x`, rotated as if its position were greater by `by`."""
        angle = (by * self.theta(dims).astype(np.float32))[:, None]
        return rotate_pairs(x, jnp.cos(angle), jnp.sin(angle), self.rope.layout)


@dataclasses.dataclass(frozen=True)
class NearAndFar(Remapping):
    """Keys in a local window keep their distance. A subclass gives the others' positions."""

    def near(self, dims: Dims) -> int:
        """The least distance that is changed."""
        raise NotImplementedError

    def remapped(self, ctx: Context) -> Positions:
        """The positions that RoPE is shown for a query and a key outside the window."""
        raise NotImplementedError

    def dot(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        query_pos, key_pos = ctx.queries.pos, ctx.keys.pos
        far_query, far_key = self.remapped(ctx)
        # RoPE has rotated q and k to their own positions already, so rotate by the difference.
        far_q = self.rotated_by(q, far_query - query_pos, ctx.dims)
        far_k = self.rotated_by(k, far_key - key_pos, ctx.dims)
        near, far = super().dot(params, q, k, ctx), super().dot(params, far_q, far_k, ctx)
        return jnp.where(query_pos - key_pos.T < self.near(ctx.dims), near, far)
