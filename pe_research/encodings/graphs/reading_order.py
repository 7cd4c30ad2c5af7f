"""Reading-order equivariant encoding: a neighbour's code is its rank among the node's neighbours.

Slots give the reading order, and any renumbering that keeps it keeps the codes. The paper has
messages in a graph network, and only its abstract was available. Here a node attends to itself and
to the nodes with an edge to it, and a sinusoid of their rank, projected, biases the logits. So
information travels one edge in each layer.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from pe_research.core import Context, Dims, Keys, Params, Queries, Scores
from pe_research.encodings.graphs import nodes
from pe_research.encodings.sequence.sinusoidal import sinusoid

_WIDTH, _BASE = 8, 100.0


def neighbours(ctx: Context) -> Bool[Array, "Q K"]:
    return ctx.select(nodes.adjacency(ctx).T) > 0


def ranks(ctx: Context) -> Int[Array, "Q K"]:
    """Only those of neighbours have a meaning."""
    return jnp.cumsum(neighbours(ctx), -1) - 1


@dataclasses.dataclass(frozen=True)
class ReadingOrder(nodes.GraphEncoding):
    """Attends along edges only, and tells a node's neighbours apart by their reading order."""

    name = "reading_order"
    paper = "Lee et al. 2021, arXiv 2106.10786"
    evidence = "abstract"

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        return nodes.init_dense(key, "rank", _WIDTH, dims.heads)

    def mask(self, params: Params, visible: Bool[Array, "Q K"], ctx: Context) -> Bool[Array, "Q K"]:
        return (visible & neighbours(ctx)) | (ctx.queries.index[:, None] == ctx.keys.index)

    def bias(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        codes = sinusoid(ranks(ctx).astype(jnp.float32), _WIDTH, _BASE)
        return neighbours(ctx) * jnp.moveaxis(nodes.dense(params, "rank", codes), -1, 0)
