"""The `k` lowest eigenvectors of the magnetic Laplacian, whose phases follow the edges' direction.

It is `laplacian`'s matrix with each edge times exp(2 pi i q (A - A^T)). Unless `absolute`, q is
divided by the number of one-way edges, or of nodes if that is less, so that it cannot wrap round.
A shared MLP reads each entry's real and imaginary part, and a dense layer joins the k results.

The authors rotate each vector's phase so that its entry at a root node is real, which depends on
the solver and on ties. Here the first vector's sum is real and positive, and the others have random
phases.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, PRNGKeyArray

from pe_research.core import Context, Count, Dims, NonNegative, Params, derive
from pe_research.encodings.graphs import nodes
from pe_research.encodings.graphs.laplacian import laplacian_of

_HIDDEN = 16


@dataclasses.dataclass(frozen=True)
class MagneticLaplacian(nodes.GraphEncoding):
    """Adds a code of complex eigenvectors, which see the direction of edges."""

    name = "magnetic_laplacian"
    paper = "Geisler et al. 2023, arXiv 2302.00049"
    evidence = "authors' code"

    k: Count = 16
    q: NonNegative = 0.25
    absolute: bool = False
    normalized: bool = True

    def matrix(self, ctx: Context) -> Complex[Array, "N N"]:
        edges = nodes.adjacency(ctx)
        one_way = jnp.minimum(jnp.sum(edges > edges.T), ctx.keys.valid.sum())
        q = self.q if self.absolute else self.q / jnp.maximum(one_way, 1)
        phases = jnp.exp(2j * jnp.pi * q * (edges - edges.T))
        return laplacian_of(nodes.undirected(edges) * phases, self.normalized)

    def eigenpairs(self, ctx: Context) -> tuple[Float[Array, "k"], Complex[Array, "N k"]]:
        key = derive(ctx.example_key, "magnetic_laplacian")
        return nodes.lowest_eigenpairs(self.matrix(ctx), ctx.keys.valid, self.k, key)

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        joined = nodes.init_dense(key, "out", self.k * _HIDDEN, dims.width)
        return nodes.init_dense(key, "in", 2, _HIDDEN) | joined

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        vectors = ctx.select(self.eigenpairs(ctx)[1])
        parts = jnp.stack([vectors.real, vectors.imag], -1)
        hidden = jax.nn.relu(nodes.dense(params, "in", parts))
        return x + nodes.dense(params, "out", hidden.reshape(len(x), -1))
