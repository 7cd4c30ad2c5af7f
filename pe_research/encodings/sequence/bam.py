"""Bayesian attention: prior[h, i, j] = -exp(log_scale) (|j - i - 2 sinh(loc)| + eps)^shape.

Each head learns its scale and its shape, which may become negative and so favour distant keys.
`loc` is 0 unless `learn_location`. The authors' code has changed over time, and the options follow
it:

- `start`: a `flat` prior, or `alibi`'s.
- `shared`: one prior for all layers.
- `ssmax`: scalable softmax multiplies a row by a learned g * ln(number of visible keys). It acts on
  `all` of the logit, or on the `content` before the prior is added, or is `off`.

The authors' models are causal. In an encoder the prior is symmetric about `loc`.
"""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pe_research.core import Context, Dims, Encoding, Keys, Params, Positive, Queries, Scores
from pe_research.encodings.sequence.alibi import slopes

# A very negative shape would reach -inf on the diagonal, and ln(1) * -inf is NaN.
_LARGEST_EXPONENT = 60.0


@dataclasses.dataclass(frozen=True)
class Bam(Encoding):
    """A learned generalized Gaussian prior over distance, with scalable softmax."""

    name = "bam"
    paper = "Bianchessi et al. 2025, arXiv 2505.22842"
    evidence = "authors' code"
    reads = ("distance",)
    shift_invariant = True
    no_decay = ("log_scale", "shape", "loc")

    start: Literal["flat", "alibi"] = "flat"
    shared: bool = False
    learn_location: bool = False
    ssmax: Literal["all", "content", "off"] = "all"
    eps: Positive = 1e-5

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        return self._init_prior(dims.heads) if self.shared else {}

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        prior = {} if self.shared else self._init_prior(dims.heads)
        return prior if self.ssmax == "off" else {**prior, "ssmax_scale": jnp.ones(dims.heads)}

    def bias(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        return jnp.zeros(()) if self.ssmax == "content" else self._prior(params, ctx)

    def logits(self, params: Params, logits: Scores, q: Queries, ctx: Context) -> Scores:
        if self.ssmax == "off":
            return logits
        seen = jnp.maximum(jnp.sum(ctx.visible, axis=-1, keepdims=True), 1)
        logits = logits * params["ssmax_scale"][:, None, None] * jnp.log(seen)
        return logits + self._prior(params, ctx) if self.ssmax == "content" else logits

    def _init_prior(self, heads: int) -> Params:
        prior = {"log_scale": jnp.zeros(heads), "shape": jnp.zeros(heads)}
        if self.start == "alibi":
            prior = {"log_scale": jnp.log(slopes(heads)), "shape": jnp.ones(heads)}
        return {**prior, "loc": jnp.zeros(heads)} if self.learn_location else prior

    def _prior(self, params: Params, ctx: Context) -> Scores:
        offset = ctx.distance[..., 0]
        if self.learn_location:
            offset = offset + 2 * jnp.sinh(params["loc"])[:, None, None]
        # jnp.abs has slope 1 at 0, which would give `loc` a gradient near 1/eps at the start.
        log_gap = jnp.log(offset * jnp.sign(offset) + self.eps)
        exponent = params["log_scale"][:, None, None] + params["shape"][:, None, None] * log_gap
        return -jnp.exp(jnp.minimum(exponent, _LARGEST_EXPONENT))
