"""Geometric transform attention: out_i = M_i^-1 sum_j softmax_j(M_i q_i . M_j k_j / s) M_j v_j.

s is sqrt(Dh). With u = (r/R, c/C) on a grid of R by C, and F = Dh/4, M rotates channel pair 2f + a
by 2 pi max_frequency[a] u_a 2^(f+1-F), for f below F. Rows and columns thus alternate, and another
grid is interpolated. `values=False` leaves the values and the output alone, which makes it a RoPE.

This is the paper's part for the image plane, on the whole head. Its blocks for cameras are left
out, since an image here has no camera. A class token, which the source lacks, sits at (0, 0),
where M = I. A scheme's positions are divided by R and C too, even if they lie beyond the grid.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.core import (
    QKV,
    Context,
    Encoding,
    Keys,
    Params,
    Positive,
    Queries,
    Setup,
    UsageError,
)
from pe_research.encodings.refusals import refuse_partners
from pe_research.encodings.sequence.rope import rotate_pairs, rotate_qk
from pe_research.encodings.vision.rope_axial import require_pairs_per_axis


@dataclasses.dataclass(frozen=True)
class Gta(Encoding):
    """Rotates queries, keys and values by their position in the image, and the output back."""

    name = "gta"
    paper = "Miyato et al. 2024, arXiv 2310.10375"
    evidence = "authors' code"
    reads = ("layer_pos",)
    works_on = ("grids",)
    shift_invariant = True

    max_frequency: tuple[Positive, ...] = (1.0, 1.0)
    values: bool = True

    def overrides(self, hook: str) -> bool:
        return super().overrides(hook) and (hook != "output" or self.values)

    def check(self, setup: Setup) -> None:
        require_pairs_per_axis(self, setup)
        if len(self.max_frequency) != 2:
            raise UsageError(
                "gta's max_frequency needs two numbers, for rows and for columns, such as [1, 1], "
                f"not {list(self.max_frequency)}."
            )
        if self.values:
            reason = "gta rotates values and outputs, unless values=False, and the other adds terms"
            refuse_partners(self, setup, ("mix", "output"), reason)

    def _angles(self, pos: Float[Array, "T 2"], ctx: Context) -> Float[Array, "T 1 M"]:
        octaves = 2.0 ** np.arange(1 - ctx.dims.head_width // 4, 1)
        per_patch = 2 * np.pi * np.outer(octaves, self.max_frequency) / np.array(ctx.grid)
        return (pos[:, None] * per_patch.astype(np.float32)).reshape(len(pos), 1, -1)

    def qkv(self, params: Params, q: Queries, k: Keys, v: Keys, ctx: Context) -> QKV:
        angle = self._angles(ctx.keys.pos, ctx)
        q, k = rotate_qk(q, k, angle, ctx)
        return q, k, rotate_pairs(v, jnp.cos(angle), jnp.sin(angle)) if self.values else v

    def output(self, params: Params, out: Queries, q: Queries, v: Keys, ctx: Context) -> Queries:
        angle = self._angles(ctx.queries.pos, ctx)
        return rotate_pairs(out, jnp.cos(angle), -jnp.sin(angle)) if self.values else out
