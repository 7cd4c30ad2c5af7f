"""DyPE: RoPE's frequencies on a larger grid, as a function of diffusion time `t`, where 1 is noise.

Each axis has its own s, the grid's side over the trained one, and a channels; with s <= 1 it is
left alone. With k = t^2, `ntk` multiplies theta_m by s^(-4km/(a-2)). `yarn` blends theta_m, its NTK
form and theta_m/s by two ramps that move with k, and multiplies q and k by 1 + 0.1 ln s. A
classifier has no time, so t is fixed here; `schedule` takes any.
"""

import dataclasses
import math
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np

from pe_research.core import QKV, Context, Keys, Params, Queries, Setup, UsageError
from pe_research.core.options import Within
from pe_research.encodings.extension.rotary import Frequencies, RopeExtension
from pe_research.encodings.sequence.rope import Rope, rope_frequencies, rotate_qk


@dataclasses.dataclass(frozen=True)
class Dype(RopeExtension):
    """Interpolates RoPE's frequencies on a larger grid, more strongly for noisier images."""

    name = "dype"
    paper = "Issachar et al. 2025, arXiv 2510.20766"
    evidence = "authors' code"
    works_on = ("grids",)
    replaces_qkv_of = Rope.name
    shift_invariant = True

    # Near 0, the authors' ramps cross over or divide by zero.
    t: Annotated[float, Within(lambda t: 0.03 <= t <= 1, "from 0.03 to 1")] = 1.0
    variant: Literal["yarn", "ntk"] = "yarn"

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if self.rotary_width(setup.dims) < 4 * setup.dims.axes:
            raise UsageError("dype needs at least two pairs of channels an axis. Widen the heads.")

    def schedule(self, t: float, width: int, trained: int, side: int) -> tuple[Frequencies, float]:
        """The frequencies and the amplitude of one axis of `width` channels."""
        base, s, k, m = self.rope.base, side / trained, t**2, np.arange(width // 2)
        theta = rope_frequencies(width, base)
        if s <= 1:
            return theta, 1.0
        if self.variant == "ntk":
            return theta * s ** (-4 * k * m / (width - 2)), 1.0

        def ramp(fast: float, slow: float) -> Frequencies:
            """From the pair with `fast` rotations along a trained side to the one with `slow`."""
            pair = [
                width * math.log(trained / math.tau / n) / (2 * math.log(base))
                for n in (fast, slow)
            ]
            low, high = max(math.floor(pair[0]), 0), min(math.ceil(pair[1]), width // 2)
            return np.clip((m - low) / (high - low or 0.001), 0, 1)

        inner, outer = ramp(1.25 * k, 0.75 * k), ramp(16 * k, 2 * k)
        interpolated = (1 - inner) * s ** (-2 * m / (width - 2)) + inner / s
        return theta * (1 - outer + outer * interpolated), 1 + 0.1 * math.log(s)

    def qkv(self, params: Params, q: Queries, k: Keys, v: Keys, ctx: Context) -> QKV:
        width, angles, amplitudes = self.rotary_width(ctx.dims) // ctx.dims.axes, [], []
        for pos, trained, side in zip(
            ctx.keys.pos.T, ctx.dims.train_grid or (), ctx.grid or (), strict=True
        ):
            frequencies, amplitude = self.schedule(self.t, width, trained, side)
            angles.append(pos[:, None, None] * frequencies.astype(np.float32))
            amplitudes += [amplitude] * len(frequencies)
        angle = jnp.concatenate(angles, -1)
        return *rotate_qk(q, k, angle, ctx, self.rope.layout, jnp.array(amplitudes)), v
