"""Stretches a learned table over more positions than it was trained on.

With `learned`, only the first L rows are read, since later ones never had a gradient. Position t
reads between them at t / `factor`, and stays on the last past the end. With no factor, an input of
n > L positions reads at t (L - 1) / (n - 1), so both ends keep their rows. The forms for sequences
are not checked against a source.

With `learned_2d`, the table is resized to each grid as `resize` says. The default is big_vision's
convention, and `bicubic` that of `transformers`; both are checked against that code.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Encoding, Extension, Params, Setup, UsageError
from pe_research.core.extension import Factor
from pe_research.encodings.sequence.learned import Learned, between_rows
from pe_research.encodings.vision.learned_2d import Learned2d
from pe_research.encodings.vision.resizing import Resize


@dataclasses.dataclass(frozen=True)
class _Stretched(Learned):
    """It goes by the name of `learned`, and so finds its table."""

    _factor: float | None = None

    def check(self, setup: Setup) -> None:
        if not setup.in_order:
            raise UsageError(
                "table_interpolation stretches the rows of the positions 0, 1, 2..., and the "
                "scheme before it trains others. Remove one."
            )
        super().check(dataclasses.replace(setup, span=setup.dims.original_length))

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        table, pos = params["table"][: ctx.dims.original_length], ctx.queries.pos[:, 0]
        if self._factor:
            return x + between_rows(table, pos / self._factor)
        step = jnp.minimum((len(table) - 1) / jnp.maximum(ctx.final_length - 1, 1), 1)
        return x + between_rows(table, pos * step)


@dataclasses.dataclass(frozen=True)
class TableInterpolation(Extension):
    """Interpolates between the trained rows of `learned` or `learned_2d`."""

    name = "table_interpolation"
    paper = "Dosovitskiy et al. 2021, arXiv 2010.11929"
    evidence = "authors' code"
    works_on = ("sequences", "grids")
    reads = ()

    factor: Factor | None = None
    resize: Resize | None = None

    def attach(self, earlier: tuple[Encoding, ...]) -> tuple[Encoding, ...]:
        for index, part in enumerate(earlier):
            if isinstance(part, Learned | Learned2d):
                return (*earlier[:index], self._changed(part), *earlier[index + 1 :], self)
        return self.attach((*earlier, Learned2d() if self.resize else Learned()))

    def _changed(self, table: Learned | Learned2d) -> Encoding:
        if isinstance(table, Learned2d):
            if self.factor:
                raise UsageError("learned_2d is resized to each grid. Remove the option factor.")
            return dataclasses.replace(table, resize=self.resize or "bilinear_align_corners")
        if self.resize:
            raise UsageError("table_interpolation's option resize is for learned_2d. Remove it.")
        return _Stretched(**table.changed(), _factor=self.factor)
