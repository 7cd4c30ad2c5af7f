"""Position-infused attention: q = (x + P) W_Q and k = (x + P) W_K, but v = x W_V, in every layer.

P is a sinusoid table, by default fairseq's as in the authors' code. It is added after the norm and
never enters the residual stream. The paper's reuse of an earlier segment is not implemented.
On a grid, by our extension, the row and the column each fill half of P, and a class token has none.
"""

import dataclasses

from jaxtyping import Array, Float

from pe_research.core import Context, Encoding, Params, Positive, Setup
from pe_research.encodings.sequence.sinusoidal import Layout, by_axis, require_width, sinusoid


@dataclasses.dataclass(frozen=True)
class Shortformer(Encoding):
    """Sinusoids added to what the query and key projections read, in every layer."""

    name = "shortformer"
    paper = "Press et al. 2021, arXiv 2012.15832"
    evidence = "authors' code"
    reads = ("layer_pos",)
    works_on = ("sequences", "grids")

    base: Positive = 10_000.0
    layout: Layout = "concat_endpoint"

    def table(self, pos: Float[Array, "T"], width: int) -> Float[Array, "T D"]:
        return sinusoid(pos, width, self.base, self.layout)

    def check(self, setup: Setup) -> None:
        require_width(self.name, setup, 2 * setup.dims.axes)

    def qk_input(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        return x + by_axis(self.table, ctx)
