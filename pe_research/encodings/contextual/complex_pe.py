"""Complex positional encoding: content is the real part of a token, and position the imaginary.

z_t = x_t + i gamma P[t] goes through complex projections to q and k, and A = q.conj(k). The logit
is F(A) / sqrt(Dh), where `score` chooses F: `phase` cos(arg A), `magnitude` |A|, `real` Re A,
`hybrid` |A| + alpha cos(arg A), or `hybrid_norm`, which first divides |A| by its maximum. As in the
paper, only the first layer has it by default. Phase logits are small, so attention is diffuse.

Our choices: P is the usual interleaved table of sinusoids; the maximum is over a query's visible
keys, since any wider one would leak the future; and x is the attention's input, so it is normalised
in a pre-norm model. The method holds both parts of its projections, and the layer's own query and
key projections go unused.
"""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_research.core import (
    Context,
    Dims,
    Encoding,
    Keys,
    Natural,
    NonNegative,
    Params,
    Positive,
    Queries,
    Scores,
    Setup,
)
from pe_research.core.options import refuse_options
from pe_research.encodings.refusals import refuse_partners
from pe_research.encodings.sequence.sinusoidal import require_width, sinusoid

Score = Literal["phase", "magnitude", "real", "hybrid", "hybrid_norm"]


def real_score(
    real: Scores, imaginary: Scores, score: Score, alpha: float, visible: Bool[Array, "Q K"]
) -> Scores:
    """F(A), from the two parts of A."""
    if score == "real":
        return real
    size = jnp.sqrt(real**2 + imaginary**2 + 1e-12)
    cosine = real / size
    if score == "hybrid_norm":
        size /= jnp.max(jnp.where(visible, size, 1e-6), axis=-1, keepdims=True)
    return {"phase": cosine, "magnitude": size}.get(score, size + alpha * cosine)


@dataclasses.dataclass(frozen=True)
class ComplexPe(Encoding):
    """Attends with complex queries and keys, whose imaginary input is a sinusoid."""

    name = "complex_pe"
    paper = "Amballa 2025, arXiv 2508.18308"
    evidence = "paper"
    reads = ("layer_pos",)

    layers: tuple[Natural, ...] | None = dataclasses.field(default=(0,), kw_only=True)
    score: Score = "phase"
    alpha: NonNegative = 0.2
    gamma: Positive = 1.0
    base: Positive = 10_000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.score.startswith("hybrid"):
            refuse_options(self, ("alpha",), f"with score={self.score!r}")

    def check(self, setup: Setup) -> None:
        require_width(self.name, setup, 2)
        reason = "complex_pe makes its own queries and keys, and would ignore changes to others"
        refuse_partners(self, setup, ("qk_input", "qkv"), reason)

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        names = ("query_real", "query_imaginary", "key_real", "key_imaginary")
        matrices = jax.random.truncated_normal(key, -2, 2, (4, dims.width, dims.attention_width))
        return dict(zip(names, matrices / math.sqrt(2 * dims.width), strict=True))

    def dot(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        def projected(name: str, x: Float[Array, "T D"], pos: Float[Array, "T A"]) -> list[Array]:
            code = self.gamma * sinusoid(pos[:, 0], ctx.dims.width, self.base, "interleaved")
            real, imaginary = params[f"{name}_real"], params[f"{name}_imaginary"]
            parts = x @ real - code @ imaginary, x @ imaginary + code @ real
            return [part.reshape(len(x), ctx.dims.heads, -1) for part in parts]

        def product(left: list[Array], right: list[Array]) -> Scores:
            return jnp.einsum("cqhd,ckhd->hqk", jnp.stack(left), jnp.stack(right))

        a, b = projected("query", ctx.queries.x, ctx.queries.pos)
        keys = projected("key", ctx.keys.x, ctx.keys.pos)
        parts = product([a, b], keys), product([b, -a], keys)
        scores = real_score(*parts, self.score, self.alpha, ctx.visible)
        return scores * ctx.dims.query_gain / math.sqrt(ctx.dims.head_width)
