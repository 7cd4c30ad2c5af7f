"""Token ids in, logits out, for one example. Batch and population come from `vmap`."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pe_research.core import Context, Encoding, Params
from pe_research.core.dropout import dropout
from pe_research.models.block import factor
from pe_research.models.layer import LayerCache, TransformerLayer
from pe_research.models.settings import ModelSettings

Cache = list[LayerCache]

# Above this, an array with a column for each id outweighs the rest of a small model.
LARGE_VOCAB = 2048


class Transformer(nn.Module):
    settings: ModelSettings
    encoding: Encoding
    vocab: int
    classes: int
    query_block: int | None = None
    remat: bool = False
    headless: bool = False  # It then returns what `head` takes, in place of logits.

    @nn.compact
    def __call__(
        self, ctx: Context, cache: Cache | None = None, wanted: tuple[ArrayLike, int] | None = None
    ) -> tuple[Float[Array, "Q classes"], Cache]:
        """Float32 logits for the rows of `ctx`, or for those `wanted` of them, and the KV cache.

        Without `cache`, the rows of `ctx` must be the whole sequence.
        """
        settings, encoding = self.settings, self.encoding
        tree = self.param("encoding", encoding.init_all, ctx.dims)

        params = encoding.params_at(tree, None)
        at_input = encoding.locate(params, ctx, None)
        x = ctx.tap("tokens", self.embedded(ctx))
        block, adds = settings.design, encoding.overrides("embed")
        if adds or block.drops_plain_tokens or block.input_dropout:
            x = encoding.embed(params, x, at_input) if adds else x
            x = dropout(x, settings.rate(block.input_dropout), "input", at_input)
        state = encoding.start_state(params, at_input)
        x, cache = run_blocks(
            settings, encoding, tree, x, state, ctx, self.query_block, self.remat, cache, wanted
        )
        # Only the head's parameters are made here, since `head` also runs outside this module.
        if self.is_initializing() and not (block.tied and self.has_variable("params", "embedding")):
            _head_layer(settings, self.classes)(x)
        elif self.is_initializing() and block.head_bias:
            self.param("head", lambda _: {"bias": jnp.zeros(self.classes)})
        if self.headless:
            return x, cache
        return head(settings, self.classes, self.variables["params"], x), cache

    def embedded(self, ctx: Context) -> Float[Array, "Q D"]:
        """The input of each row. A modality whose inputs are not token ids overrides this."""
        init = self.settings.design.token_initializer(ctx.dims)
        table = self.param("embedding", init, (self.vocab, self.settings.width))
        if self.vocab > LARGE_VOCAB:
            x = jnp.asarray(table)[ctx.queries.ids]
        else:  # A product, because the gradient of a gather is a slow scatter.
            x = jnp.matmul(jax.nn.one_hot(ctx.queries.ids, self.vocab), table, precision="highest")
        return x * self.settings.design.token_gain(ctx.dims)


def _head_layer(settings: ModelSettings, classes: int) -> nn.Dense:
    block = settings.design
    return block.dense(settings.width, classes, "head", block.head_bias, settings.dims)


def head(
    settings: ModelSettings, classes: int, weights: Any, x: Float[Array, "... D"]
) -> Float[Array, "... classes"]:
    """Float32 logits. A tied head has no kernel, and reads the first rows of the tokens' table."""
    own, x = weights.get("head", {}), x.astype(jnp.float32)
    if (scale := factor(settings.design.head_scale, 1 / math.sqrt(settings.width))) != 1:
        x *= scale
    logits = jnp.inner(x, own["kernel"].T if "kernel" in own else weights["embedding"][:classes])
    return logits + own["bias"] if "bias" in own else logits


def run_blocks(
    settings: ModelSettings,
    encoding: Encoding,
    tree: dict[str, Params],
    x: Float[Array, "Q D"],
    state: Float[Array, "Q H F"],
    ctx: Context,
    query_block: int | None,
    remat: bool,
    cache: Cache | None = None,
    wanted: tuple[ArrayLike, int] | None = None,
) -> tuple[Float[Array, "Q D"], Cache]:
    """Every block and the final norm, as layers of the module that calls this."""
    x, new_cache = ctx.tap("stream", x.astype(settings.dtype)), []
    for layer in range(settings.layers):
        params, here = encoding.params_at(tree, layer), encoding.at_layer(layer)
        apply = functools.partial(
            TransformerLayer.__call__,
            params=params,
            ctx=here.locate(params, ctx, layer),
            cache=cache[layer] if cache else None,
            wanted=wanted if layer == settings.layers - 1 else None,
        )
        block = TransformerLayer(settings, here, query_block, name=f"block{layer}")
        x, state, records = (nn.remat(apply) if remat else apply)(block, x, state)
        x = ctx.tap("stream", x)
        new_cache.append(records)
    if settings.arranged.norm_at != "post":
        x = settings.design.normalizer(settings.dtype, "final_norm")(x)
    return x, new_cache
