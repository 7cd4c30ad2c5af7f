"""Locally enhanced positional encoding: out = softmax(q k / sqrt(Dh)) v + conv(v), in every layer.

The convolution is depthwise, 3 by 3, with a bias and zeros beyond the edge. It leaves the layer's
attention weights as they are, and serves any grid.

CSWin attends within stripes and pads at each stripe's edge. Attention here is global, so the one
stripe is the grid. Our choices: a class token neither gives to the convolution nor gets from it,
the kernel starts uniform within 1/3 of 0, and the bias at 0.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pe_research.core import (
    Context,
    Dims,
    Encoding,
    Keys,
    Params,
    Queries,
    Scores,
    Setup,
)
from pe_research.encodings.refusals import require_patch_queries
from pe_research.encodings.vision.peg import depthwise_convolution


@dataclasses.dataclass(frozen=True)
class Lepe(Encoding):
    """A depthwise convolution of the values, added to the attention's output."""

    name = "lepe"
    paper = "Dong et al. 2022, arXiv 2107.00652"
    evidence = "authors' code"
    reads = ()
    works_on = ("grids",)

    def check(self, setup: Setup) -> None:
        require_patch_queries(self, setup)

    def init_layer(self, key: PRNGKeyArray, dims: Dims) -> Params:
        kernel = jax.random.uniform(key, (3, 3, dims.attention_width), minval=-1) / 3
        return {"kernel": kernel, "bias": jnp.zeros(dims.attention_width)}

    def mix(self, params: Params, weights: Scores, v: Keys, ctx: Context) -> Queries:
        local = depthwise_convolution(ctx.to_grid(v.reshape(len(v), -1)), params["kernel"])
        return ctx.select(ctx.from_grid(local + params["bias"]).reshape(v.shape))
