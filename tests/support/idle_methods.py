"""A plug-in with methods whose effect is easy to cancel, or to miss."""

import dataclasses

import jax
import jax.numpy as jnp

from pe_research.core import Encoding


@dataclasses.dataclass(frozen=True)
class QueryScale(Encoding):
    name = "query_scale"
    reads = ()

    def init_layer(self, key, dims):
        return {"scale": jnp.full((dims.heads, 1), 0.43)}

    def qkv(self, params, q, k, v, ctx):
        return q * params["scale"] * jnp.log(ctx.queries.index + 2.0)[:, None, None], k, v


@dataclasses.dataclass(frozen=True)
class UnitNorm(Encoding):
    name = "unit_norm"
    reads = ()

    def qkv(self, params, q, k, v, ctx):
        return *(a * jax.lax.rsqrt((a**2).mean(-1, keepdims=True) + 1e-6) for a in (q, k)), v


@dataclasses.dataclass(frozen=True)
class Damped(Encoding):
    name = "damped"
    reads = ()

    def qkv(self, params, q, k, v, ctx):
        return q / 100, k, v


@dataclasses.dataclass(frozen=True)
class Shy(Encoding):
    """Changes the attention logits, but only on one occasion."""

    name = "shy"
    reads = ()

    when: str = "never"

    def logits(self, params, logits, q, ctx):
        if self.when == "backward":
            return jax.lax.stop_gradient(logits)
        if self.when == "large":
            return logits.clip(-50, 50)
        acts = {
            "never": False,
            "midway": ctx.train & (ctx.step == 11),
            "seldom": ctx.train & (jax.random.uniform(ctx.example_key) < 0.01),
            "deep": ctx.layer == 1,
            "tilde": (ctx.keys.ids == ord("~")).any(),
        }[self.when]
        return jnp.where(acts, 2 * logits, logits)
