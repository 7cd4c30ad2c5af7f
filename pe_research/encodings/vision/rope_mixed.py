"""Mixed RoPE: channel pair m of head h rotates by r f[0, h, m] + c f[1, h, m], with f learned.

Each layer has its own f. A head starts as `rope_axial` with its two axes rotated by a random angle.
The authors' default base is 10 here and 100 there, so give both one base to compare only the
mixing. Other grids and the class token are treated as in `rope_axial`.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import Context, Dims, Params, Positive
from pe_research.encodings.vision.rope_axial import RopeAxial, column_first_angles


def tilted_frequencies(
    tilt: Float[Array, "H"], head_width: int, base: float
) -> Float[Array, "2 H M"]:
    """The angles of one step down and one step right, with each head's axes rotated by `tilt`."""
    down, right = column_first_angles(jnp.eye(2), head_width, base)
    cos, sin = jnp.cos(tilt)[:, None], jnp.sin(tilt)[:, None]
    return jnp.stack([down * cos + right * sin, right * cos - down * sin])


@dataclasses.dataclass(frozen=True)
class RopeMixed(RopeAxial):
    """Rotates queries and keys along learned directions of the image."""

    name = "rope_mixed"
    paper = "Heo et al. 2024, arXiv 2403.13298"
    evidence = "authors' code"
    no_decay = ("frequencies",)

    base: Positive = 10.0

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        tilt = jax.random.uniform(key, (dims.heads,), maxval=2 * jnp.pi)
        return {"frequencies": tilted_frequencies(tilt, dims.head_width, self.base)}

    def key_angles(self, params: Params, ctx: Context) -> Float[Array, "K H M"]:
        return jnp.einsum("ka,ahm->khm", ctx.keys.pos, params["frequencies"], precision="highest")
