"""A Vision Transformer on the shared block."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from pe_research.core import Context, Encoding, Example
from pe_research.core.dropout import dropout
from pe_research.models.answering import Model, Weights
from pe_research.models.settings import ModelSettings
from pe_research.models.transformer import run_blocks


class VisionTransformer(nn.Module):
    settings: ModelSettings
    encoding: Encoding
    labels: int
    classes: int
    query_block: int | None = None
    remat: bool = False

    @nn.compact
    def __call__(
        self, patches: UInt8[Array, "rows columns F"], ctx: Context
    ) -> tuple[Float[Array, "labels classes"], Float[Array, "T D"]]:
        """Float32 logits, and the last layer's output for each token."""
        settings, encoding, block = self.settings, self.encoding, self.settings.design
        tree = self.param("encoding", encoding.init_all, ctx.dims)
        params = encoding.params_at(tree, None)

        project = block.dense(patches.shape[-1], settings.width, "patch", True, ctx.dims)
        x = encoding.regrid(params, ctx.tap("tokens", project(patches / 127.5 - 1)), ctx)
        if x.shape[:-1] != ctx.grid:
            ctx = ctx.with_grid(x.shape[:-1])
        x = ctx.from_grid(x)
        if ctx.dims.class_token:
            init = nn.initializers.truncated_normal(0.02)
            x = x.at[0].set(self.param("class_token", init, (settings.width,)))

        at_input = encoding.locate(params, ctx, None)
        x = encoding.embed(params, x, at_input)
        x = dropout(x, settings.rate(block.input_dropout), "input", at_input)
        state = encoding.start_state(params, at_input)
        x, _ = run_blocks(settings, encoding, tree, x, state, ctx, self.query_block, self.remat)

        x = x.astype(jnp.float32)
        pooled = x[0] if ctx.dims.class_token else x.mean(0)
        classes = self.labels * self.classes
        logits = block.dense(settings.width, classes, "head", block.head_bias, ctx.dims)(pooled)
        return logits.reshape(self.labels, self.classes), x


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViT(Model):
    """Reads an image's patches, and gives each of its labels at once."""

    protocol = "resize"

    channels: int
    labels: int

    @property
    def network(self) -> Any:
        sizes = self.labels, self.output_vocab, self.query_block
        return VisionTransformer(self.settings, self.encoding, *sizes, self.remat)

    def init(self, key: PRNGKeyArray) -> Weights:
        grid = self.train_grid or ()
        patches = jnp.zeros((*grid, self.channels * self.settings.patch**2), jnp.uint8)
        return self.network.init(key, patches, Context.on_grid(grid, self.dims, key=key))["params"]

    def outputs(
        self, weights: Weights, example: Example, ctx: Context, slots: int
    ) -> tuple[Float[Array, "slots classes"], Float[Array, "T D"]]:
        return self.network.apply({"params": weights}, example.patches, ctx)

    def _whole_pass(self, weights: Weights, example: Example, ctx: Context) -> None:
        self.outputs(weights, example, ctx, self.labels)

    def logits(
        self, weights: Weights, example: Example, ctx: Context, slots: int
    ) -> Float[Array, "slots classes"]:
        return self.outputs(weights, example, ctx, slots)[0]
