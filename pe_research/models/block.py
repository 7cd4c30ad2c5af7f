"""The Transformer block that every model is made of, and its layers."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pe_research.core import Context, Encoding, Params, attend, derive
from pe_research.models.settings import ModelSettings

# One layer's KV cache. It holds raw keys and values, which hooks transform anew at each use.
LayerCache = dict[str, Array]


def dense(inputs: int, outputs: int, dtype: str, name: str, bias: bool = True) -> nn.Dense:
    """Initialised as in the randomized-encodings study."""
    # Flax's default widens the distribution to make up for its truncation; the study does not.
    init = nn.initializers.truncated_normal(1 / math.sqrt(inputs))
    return nn.Dense(
        outputs, use_bias=bias, kernel_init=init, dtype=dtype, dot_general=_product, name=name
    )


def _product(x: Float[Array, "... I"], kernel: Float[Array, "I O"], *_: Any, **__: Any) -> Array:
    """`x @ kernel`, in the form whose gradient XLA gives to its fast CPU library in a loop."""
    return jnp.inner(x, kernel.T)


def layer_norm(dtype: str, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-5, dtype=dtype, name=name)


def dropout(x: Float[Array, "Q D"], rate: float, site: str, ctx: Context) -> Float[Array, "Q D"]:
    """Dropout keyed by slot, so that padding, query blocks and the KV cache change no mask."""
    if rate == 0:
        return x
    key = derive(ctx.example_key, f"dropout {site} {ctx.layer}")

    def kept(index: Array) -> Array:
        return jax.random.bernoulli(derive(key, index), 1 - rate, x.shape[1:])

    return jnp.where(jax.vmap(kept)(ctx.queries.index), x / (1 - rate), 0)


class Block(nn.Module):
    settings: ModelSettings
    encoding: Encoding
    query_block: int | None

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "Q D"],
        state: Float[Array, "Q H F"],
        params: Params,
        ctx: Context,
        cache: LayerCache | None,
        wanted: tuple[ArrayLike, int] | None,
    ) -> tuple[Float[Array, "Q D"], Float[Array, "Q H F"], LayerCache]:
        """Computes the rows of `ctx`, and takes any others from the KV cache.

        `wanted`, a start and a count, narrows the rows that come out.
        """
        encoding, dtype, rate = self.encoding, self.settings.dtype, self.settings.dropout
        width, hidden = self.settings.width, self.settings.width * self.settings.mlp_ratio
        pre_norm = self.settings.norm == "pre"
        norm1, norm2 = layer_norm(dtype, "norm1"), layer_norm(dtype, "norm2")
        records: LayerCache = {}

        def record(name: str, rows: Array) -> Any:
            """The cached array of the whole sequence, with the new rows written in."""
            if cache is not None:
                first = ctx.queries.index[0]
                rows = jax.lax.dynamic_update_slice_in_dim(cache[name], rows, first, axis=0)
            records[name] = rows
            return rows

        def heads(name: str, h: Array) -> Array:
            projected = dense(width, width, dtype, name, bias=False)(h)
            return projected.reshape(len(h), self.settings.heads, -1)

        if encoding.overrides("block"):
            x = ctx.select(encoding.block(params, record("stream", x), ctx)).astype(dtype)
        h = norm1(x) if pre_norm else x
        addressed = encoding.qk_input(params, h, ctx).astype(dtype)
        k, v = record("k", heads("key", addressed)), record("v", heads("value", h))
        ctx = ctx.with_keys(x=record("x", h), state=record("state", state))
        if wanted is not None:
            x, addressed = (jax.lax.dynamic_slice_in_dim(a, *wanted) for a in (x, addressed))
            ctx = ctx.rows(*wanted)

        q = heads("query", addressed)
        kernels = [self.variables["params"][name]["kernel"] for name in ("query", "key")]
        ctx = ctx.replace(kernels=jnp.stack(kernels))
        attended = attend(encoding, params, q, k, v, ctx, self.query_block, fused=True, check=False)
        out = dense(width, width, dtype, "out", bias=False)(attended.out.reshape(len(x), width))
        x = x + dropout(ctx.tap("attention_output", out), rate, "attention", ctx)
        x = x if pre_norm else norm1(x)

        h = nn.relu(dense(width, hidden, dtype, "mlp_in")(norm2(x) if pre_norm else x))
        out = dense(hidden, width, dtype, "mlp_out")(ctx.tap("neurons", h))
        x = x + dropout(out, rate, "mlp", ctx)
        x = x if pre_norm else norm2(x)
        return x, encoding.update_state(params, attended.state, out, ctx), records
