"""LOOPE: x + [sin(X w), cos(X w)], where X = XG + XC is a patch's position in a learned order.

XG is the step at which the generalized Hilbert curve visits the patch. XC, from -1 to 1, depends on
the image: 32 features for each patch, 5 by 5 convolutions down to 16, 8, 4 and 1 channels, a norm,
a dense layer from all N patches to all N, and tanh. `context` chooses:

- `dense`: as published. The dense layer fixes N, so no other grid is accepted.
- `resized`: ours. The map is resized bilinearly to the training grid before that layer, and back
  after it. On the training grid this is `dense`.
- `none`: XC = 0, which leaves the Hilbert order, with no parameters.

Every grid has a curve of its own, so XG numbers the patches anew at another resolution.

Departures: the 32 features come from the patch's embedding and its coordinates, where the paper
convolves pixels and coordinate planes; write loope first in a sum to keep other encodings out of
them. The norm is over one image's map, not over a batch. Where the paper is silent, we choose GELU,
w_m = base^(-2m/D), the initial values, and nothing for a class token. Only the curve is checked
against outside code.
"""

import dataclasses
import itertools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import Context, Dims, Encoding, Params, Positive, Setup, derive
from pe_research.encodings.refusals import require_training_grid
from pe_research.encodings.sequence.sinusoidal import require_width, sinusoid
from pe_research.encodings.vision.hilbert import hilbert_order
from pe_research.encodings.vision.resizing import resized

_CHANNELS = (32, 16, 8, 4, 1)
_TAPS = 5


def context_offsets(
    params: Params, x: Float[Array, "rows columns D"], trained: tuple[int, ...]
) -> Float[Array, "rows columns"]:
    """XC."""
    grid = x.shape[:2]
    planes = np.meshgrid(*(np.linspace(-1, 1, side) for side in grid), indexing="ij")
    h = jnp.concatenate([x, np.stack(planes, axis=-1)], axis=-1)
    for n in range(len(_CHANNELS)):
        kernel, layout = params[f"kernel{n}"], ("NHWC", "HWIO", "NHWC")
        h = jax.lax.conv_general_dilated(h[None], kernel, (1, 1), "SAME", dimension_numbers=layout)
        h = jax.nn.gelu(h[0] + params[f"bias{n}"])
    flat = resized(h, trained, "bilinear").ravel()
    flat = (flat - flat.mean()) * jax.lax.rsqrt(flat.var() + 1e-5)
    mixed = (flat @ params["dense"] + params["dense_bias"]).reshape(*trained, 1)
    return jnp.tanh(resized(mixed, grid, "bilinear")[..., 0])


@dataclasses.dataclass(frozen=True)
class Loope(Encoding):
    """Sinusoids of a patch's position on a Hilbert curve, adjusted by the image's content."""

    name = "loope"
    paper = "Chowdhury et al. 2025, arXiv 2504.14386"
    evidence = "paper"
    reads = ()
    works_on = ("grids",)

    context: Literal["dense", "resized", "none"] = "dense"
    base: Positive = 10_000.0

    def check(self, setup: Setup) -> None:
        require_width(self.name, setup, 2)
        if self.context == "dense":
            require_training_grid(self.name, setup, "write loope(context='resized')")

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        if self.context == "none":
            return {}
        count = math.prod(dims.train_grid or ())
        dense = jax.random.normal(derive(key, "dense"), (count, count)) / math.sqrt(count)
        params = {"dense": dense, "dense_bias": jnp.zeros(count)}
        for n, (before, after) in enumerate(itertools.pairwise((dims.width + 2, *_CHANNELS))):
            taps = _TAPS if n else 1
            kernel = jax.random.normal(derive(key, n), (taps, taps, before, after))
            params[f"kernel{n}"] = kernel * math.sqrt(2 / before) / taps
            params[f"bias{n}"] = jnp.zeros(after)
        return params

    def embed(self, params: Params, x: Float[Array, "K D"], ctx: Context) -> Float[Array, "K D"]:
        order = jnp.asarray(hilbert_order(*(ctx.grid or ())), jnp.float32)
        if self.context != "none":
            patches = ctx.to_grid(x).astype(jnp.float32)
            order += context_offsets(params, patches, ctx.dims.train_grid or ())
        return x + ctx.from_grid(sinusoid(order, ctx.dims.width, self.base))
