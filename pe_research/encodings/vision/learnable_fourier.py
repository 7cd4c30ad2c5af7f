"""Learnable Fourier features: x + GELU(f W1 + b1) W2 + b2, with f = [cos(p W), sin(p W)] / sqrt(F).

F is `features`. The axes of the position p are split into `groups`, which share the parameters and
each fill their part of the width. A sequence has one axis, and so one group.

W starts with a standard deviation of 1/gamma, so that f(p).f(p') approximates a Gaussian of width
gamma; a common port has 1/gamma^2. `normalized` scales each axis to run from 0 to 1. gamma is in
the units of p, and defaults to 4 tokens, or to 0.1 if normalized.

On a grid p is (row, column), and by our choice a class token gets zeros.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_research.core import Context, Count, Dims, Encoding, Params, Positive, Setup, UsageError


def fourier_features(pos: Float[Array, "*T M"], w: Float[Array, "M F/2"]) -> Float[Array, "*T F"]:
    angle = jnp.matmul(pos, w, precision="highest")
    return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], axis=-1) / math.sqrt(2 * w.shape[1])


@dataclasses.dataclass(frozen=True)
class LearnableFourier(Encoding):
    """An MLP of sinusoids with learned frequencies, added to the input."""

    name = "learnable_fourier"
    paper = "Li et al. 2021, arXiv 2106.02795"
    evidence = "library"
    reads = ("input_pos",)
    works_on = ("sequences", "grids")
    no_decay = ("frequencies",)

    features: Count = 64
    hidden: Count = 32
    gamma: Positive | None = None
    groups: Count = 1
    normalized: bool = False

    def check(self, setup: Setup) -> None:
        dims = setup.dims
        if self.features % 2:
            raise UsageError(f"learnable_fourier needs features to be even, not {self.features}.")
        if dims.axes % self.groups or dims.width % self.groups:
            raise UsageError(
                f"learnable_fourier needs groups={self.groups} to divide both the number of "
                f"position axes, {dims.axes}, and model.width, {dims.width}."
            )
        if self.normalized and not setup.in_order:
            raise UsageError(
                "learnable_fourier(normalized=True) divides by the length, which does not bound "
                "the positions of the scheme before it. Remove the option or the scheme."
            )

    def init(self, key: PRNGKeyArray, dims: Dims) -> Params:
        keys, width = jax.random.split(key, 3), dims.width // self.groups
        gamma = self.gamma or (0.1 if self.normalized else 4.0)
        shape = (dims.axes // self.groups, self.features // 2)
        return {
            "frequencies": jax.random.normal(keys[0], shape) / gamma,
            # The features are divided by sqrt(F) already.
            "w1": jax.random.normal(keys[1], (self.features, self.hidden)),
            "b1": jnp.zeros(self.hidden),
            "w2": jax.random.normal(keys[2], (self.hidden, width)) / math.sqrt(self.hidden),
            "b2": jnp.zeros(width),
        }

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        pos = ctx.queries.pos
        if self.normalized:
            pos = pos / jnp.maximum(jnp.asarray(ctx.grid or ctx.length) - 1, 1)
        features = fourier_features(pos.reshape(len(x), self.groups, -1), params["frequencies"])
        hidden = jax.nn.gelu(features @ params["w1"] + params["b1"], approximate=False)
        encoded = (hidden @ params["w2"] + params["b2"]).reshape(x.shape)
        return x + jnp.where(ctx.select(ctx.is_patch)[:, None], encoded, 0)
