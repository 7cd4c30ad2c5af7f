"""Dynamic NTK: `ntk` with the factor s * max(1, n / L) - (s - 1), so plain RoPE up to L.

One set of frequencies serves a whole example. `transformers`, against which it is checked, lets n
grow while it decodes. Here n is the final length from the first step, so decoding with the KV cache
agrees with a full pass. Past L, an early token's loss therefore depends on the length of its
example.
"""

import dataclasses

from jaxtyping import Array, Float

from pe_research.core import Context, Params, Setup
from pe_research.core.extension import Factor
from pe_research.encodings.extension.ntk import Ntk, ntk_scaled
from pe_research.encodings.extension.scales import require_token_positions, stretch


@dataclasses.dataclass(frozen=True)
class DynamicNtk(Ntk):
    """Raises RoPE's base as far as each example's length requires."""

    name = "dynamic_ntk"
    paper = "emozilla 2023, in Peng et al. 2023, arXiv 2309.00071"
    evidence = "library"

    factor: Factor = 1.0

    def check(self, setup: Setup) -> None:
        require_token_positions(self.name, setup)
        super().check(setup)

    def frequencies(self, params: Params, ctx: Context) -> Float[Array, "M"]:
        return ntk_scaled(self.theta(ctx.dims), 1 + self.factor * (stretch(ctx) - 1))
