"""The contract of a task for a coordinate network: a value at every point of a unit cube."""

import dataclasses
import functools
from typing import TYPE_CHECKING, ClassVar

import jax
import numpy as np
from jaxtyping import Array, Float

from pe_research.core.host import on_the_host
from pe_research.core.resolution import Shape
from pe_research.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class FieldTask(Task):
    """Points are the centres of the cells of a grid, so point n of N stands at (n + 0.5)/N."""

    family = "fields"
    metric = "psnr"
    models = ("field",)
    input_vocab = 0
    axes: ClassVar[int] = 2

    if TYPE_CHECKING:

        @property
        def channels(self) -> int: ...

    @classmethod
    def declaration_fault(cls) -> str:
        if not hasattr(cls, "channels"):
            return "it must set channels"
        return "it must define `value`" if cls.value is FieldTask.value else ""

    @property
    def output_vocab(self) -> int:
        return self.channels

    @functools.cached_property
    def chance(self) -> float:
        """The PSNR of giving the mean value everywhere."""
        points = np.random.default_rng(0).random((2**14, self.axes), np.float32)
        with on_the_host(), jax.ensure_compile_time_eval():
            values = np.asarray(jax.jit(jax.vmap(self.value))(points), float)
        return round(-10 * np.log10(max(values.var(0).mean(), 1e-10)).item(), 1)

    def grid(self, shape: Shape) -> tuple[int, ...]:
        """The cells along each axis at a resolution."""
        return shape[-self.axes :]

    def value(self, point: Float[Array, "A"]) -> Float[Array, "channels"]:
        """The field's true value at a point. Each channel runs from 0 to 1."""
        raise NotImplementedError

    def point_tags(self, point: Float[Array, "A"]) -> dict[str, Float[Array, "..."]]:
        """Facts about a point for encodings to use, one for each of `tag_names`."""
        return {}
