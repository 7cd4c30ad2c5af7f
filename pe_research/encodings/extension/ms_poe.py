"""Multi-scale positional encoding: each head divides positions by a ratio of its own.

Ratio m of H is ratio_min + (ratio_max - ratio_min) * m / H. A head's score is the number of its
attention weights, from unrotated q and k, that exceed three times their mean. With `order` the
heads by falling score, head h takes ratio order[h]. That is the authors' code, against which it is
checked; giving the highest score the least ratio would take the inverse of `order`.

The authors score the prompt's last token and use its order for every row. Earlier rows would then
depend on a later token, and text has no prompt. So here each row has its own order, which for that
token is theirs. It costs H + 1 products of queries and keys.

The first `exempt_layers` layers keep plain RoPE: two, or half of a model with fewer than four.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pe_research.core import Context, Keys, Natural, Params, Queries, Scores, Setup, UsageError
from pe_research.core.extension import Factor
from pe_research.encodings.extension.remapping import Remapping
from pe_research.encodings.extension.scales import is_exempt, require_a_layer
from pe_research.encodings.refusals import refuse_partners
from pe_research.encodings.sequence.rope import Rope


def head_order(logits: Scores, visible: Bool[Array, "Q K"]) -> Int[Array, "H Q"]:
    """For each row, the heads by falling score. Ties go to the earlier head."""
    weights = jax.nn.softmax(logits, where=visible)
    score = jnp.sum(weights * visible.sum(-1, keepdims=True) > 3, axis=-1)
    return jnp.argsort(-score, axis=0)


@dataclasses.dataclass(frozen=True)
class MsPoe(Remapping):
    """Interpolates RoPE's positions by a different ratio in each head."""

    name = "ms_poe"
    paper = "Zhang et al. 2024, arXiv 2403.04797"
    evidence = "authors' code"
    replaces_qkv_of = Rope.name
    any_scheme = True

    ratio_min: Factor = 1.2
    ratio_max: Factor = 1.8
    exempt_layers: Natural | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio_max < self.ratio_min:
            raise UsageError(f"ratio_max must be at least ratio_min, {self.ratio_min}.")

    def check(self, setup: Setup) -> None:
        super().check(setup)
        require_a_layer(self, self.exempt_layers, setup.dims)
        reason = "ms_poe would hand it queries and keys that rope has not rotated"
        refuse_partners(self, setup, ("bias", "logits", "output"), reason)

    def dot(self, params: Params, q: Queries, k: Keys, ctx: Context) -> Scores:
        product, heads = super().dot, ctx.dims.heads

        def interpolated_by(ratio: Array | float) -> Scores:
            rotated_q = self.rotated_by(q, ctx.queries.pos / ratio, ctx.dims)
            return product(
                params, rotated_q, self.rotated_by(k, ctx.keys.pos / ratio, ctx.dims), ctx
            )

        if is_exempt(self.exempt_layers, ctx):
            return interpolated_by(1.0)
        unrotated = product(params, q, k, ctx)
        order = head_order(unrotated, ctx.visible)[..., None]
        ratios = jnp.asarray(np.linspace(self.ratio_min, self.ratio_max, heads, endpoint=False))

        def with_ratio(m: Array, logits: Scores) -> Scores:
            return jnp.where(order == m, interpolated_by(ratios[m]), logits)

        return jax.lax.fori_loop(0, heads, with_ratio, unrotated)
