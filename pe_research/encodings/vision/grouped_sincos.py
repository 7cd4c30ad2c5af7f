"""SatMAE's sinusoids, added to the input: [`sincos_2d` of (r, c), e(g_1), ..., e(g_n)].

e(g) = [sin(g w), cos(g w)] has G = `group_width` channels, with w_m = base^(-2m/G), and the plane
has the channels that remain. By default the e share a third of the width, rounded down to a
multiple of 4 each, as SatMAE's 256 of 768 do. A class token gets nothing. The table is fixed,
whereas the authors' spectral classifier goes on to train it.

The last two position axes are the row and the column, and each axis before them is a g: in
SatMAE a group of spectral bands, or a field of a timestamp. A model of your own can supply such
axes through `Context.at` or `Context.on_grid`.

The ViT here has none. All channels of a patch make one token, so there is one group, g = 0, whose
e is the same for every patch. The method is then a narrower `sincos_2d` beside a constant, and
its scores say nothing about grouping.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Count, Dims, Encoding, Params, Positive, Setup, UsageError
from pe_research.core.options import refuse_options
from pe_research.encodings.sequence.sinusoidal import sinusoid
from pe_research.encodings.vision.sincos_2d import plane_sinusoid


@dataclasses.dataclass(frozen=True)
class GroupedSincos(Encoding):
    """2-D sinusoids beside those of a band or a time, which are constant in this ViT."""

    name = "grouped_sincos"
    paper = "Cong et al. 2022, arXiv 2207.08051"
    evidence = "authors' code"
    reads = ("input_pos",)
    works_on = ("grids",)

    base: Positive = 10_000.0
    group_width: Count | None = None

    def _widths(self, dims: Dims) -> tuple[int, int]:
        """The channels of the plane, and of each further axis."""
        further = max(dims.axes - 2, 1)
        each = self.group_width or max(dims.width // (12 * further), 1) * 4
        return dims.width - further * each, each

    def check(self, setup: Setup) -> None:
        plane, each = self._widths(setup.dims)
        if each % 2 or plane < 4 or plane % 4:
            raise UsageError(
                "grouped_sincos needs an even group_width that leaves rows and columns a positive "
                f"multiple of 4 channels, but {each} leaves {plane} of {setup.dims.width}. Change "
                "group_width or model.width."
            )
        if plane == 4 and (each == 2 or setup.dims.axes == 2):
            refuse_options(self, ("base",), "where each axis has one frequency")

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        pos, (plane, each) = ctx.queries.pos, self._widths(ctx.dims)
        groups = pos[:, :-2] if ctx.dims.axes > 2 else jnp.zeros((len(pos), 1))
        of_plane = plane_sinusoid(pos[:, -2:], plane, self.base)
        of_groups = sinusoid(groups, each, self.base).reshape(len(pos), -1)
        return x + jnp.hstack([of_plane, of_groups]) * ctx.select(ctx.is_patch)[:, None]
