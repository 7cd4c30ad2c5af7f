"""Entropy-aware ABF: `abf`, and the query at position i is multiplied by max(1, ln(i + 1) / ln L).

The first `exempt_layers` layers get the new base but not the multiplier. The paper exempts two; our
default is that, or half of a model with fewer than four. Checked against the authors' code for a
scaled layer, with L in place of its constant 4096.
"""

import dataclasses

from pe_research.core import QKV, Context, Keys, Natural, Params, Queries, Setup
from pe_research.encodings.extension.abf import Abf
from pe_research.encodings.extension.scales import is_exempt, log_length_scale, require_a_layer


@dataclasses.dataclass(frozen=True)
class EntropyAbf(Abf):
    """Gives RoPE another base, and sharpens the attention of queries past the training length."""

    name = "entropy_abf"
    paper = "Zhang et al. 2024, arXiv 2401.07004"
    evidence = "authors' code"
    causal_only = True  # Only then is i + 1 the number of keys.
    shift_invariant = False

    exempt_layers: Natural | None = None

    def check(self, setup: Setup) -> None:
        super().check(setup)
        require_a_layer(self, self.exempt_layers, setup.dims)

    def qkv(self, params: Params, q: Queries, k: Keys, v: Keys, ctx: Context) -> QKV:
        q, k, v = super().qkv(params, q, k, v, ctx)
        if is_exempt(self.exempt_layers, ctx):
            return q, k, v
        return q * log_length_scale(ctx)[:, None, None], k, v
