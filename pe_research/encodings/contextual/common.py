"""Gates and running sums that several contextual encodings share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_research.core import Dims, Params, Scores, derive

_RUN = 32


def init_gate(key: PRNGKeyArray, name: str, dims: Dims) -> Params:
    """An affine map from a token to one number for each head, which starts near zero."""
    matrix = 0.02 * jax.random.normal(derive(key, name), (dims.width, dims.heads))
    return {name: matrix, f"{name}_bias": jnp.zeros(dims.heads)}


def gate(params: Params, name: str, x: Float[Array, "T D"]) -> Float[Array, "H T"]:
    """That map, in float32."""
    return (x.astype(jnp.float32) @ params[name] + params[f"{name}_bias"]).T


def sum_from(terms: Scores) -> Scores:
    """For each key, the sum of its term and all later ones.

    Within runs of keys it is a matrix product, since XLA's `cumsum` is slow on a CPU.
    """
    *rows, keys = terms.shape
    runs = jnp.pad(terms, [(0, 0), (0, 0), (0, -keys % _RUN)]).reshape(*rows, -1, _RUN)
    within = jnp.matmul(runs, jnp.tri(_RUN, dtype=terms.dtype), precision="highest")
    totals = jnp.pad(within[..., 1:, 0], [(0, 0), (0, 0), (0, 1)])
    later = jax.lax.cumsum(totals, axis=2, reverse=True)
    return (within + later[..., None]).reshape(*rows, -1)[..., :keys]


def sum_after(terms: Float[Array, "H #Q K"], counted: Bool[Array, "Q K"]) -> Scores:
    """For each key, the sum of the counted terms in later slots.

    Summing back from the query keeps nearby keys exact at any length, which a difference of two
    running sums from the start would not.
    """
    later = jnp.pad(jnp.where(counted, terms, 0)[..., 1:], [(0, 0), (0, 0), (0, 1)])
    return sum_from(later)
