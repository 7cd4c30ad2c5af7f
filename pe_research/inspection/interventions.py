"""Measurements that intervene in the forward pass, or take a gradient through it."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pe_research.core import Context, Example, derive
from pe_research.core.attention import Call
from pe_research.inspection.activations import (
    Rows,
    activations,
    attention_of,
    tapped,
)
from pe_research.models import Model, Weights
from pe_research.models.answering import answer_of


def influence(
    model: Model, weights: Weights, example: Example, ctx: Context, query: Int[Array, ""]
) -> dict[str, Array]:
    """For each input, the norm of the gradient of a random direction of one final state."""

    def final(nudge: Array) -> Float[Array, ""]:
        state = tapped(model, weights, example, ctx, tokens=lambda x: x + nudge)["stream"][-1]
        direction = jax.random.normal(derive(ctx.example_key, "direction"), state.shape[1:])
        return state[query] @ direction

    inputs = example.tokens.shape if example.patches is None else example.patches.shape[:-1]
    gradient = jax.grad(final)(jnp.zeros((*inputs, model.dims.width)))
    return {"influence": jnp.linalg.norm(gradient, axis=-1)}


def profiles(
    model: Model, weights: Weights, example: Example, ctx: Context, rows: Rows
) -> dict[str, Array]:
    """What the encoding alone makes of each pair of positions, as (L, H, Q, K)."""

    def of_layer(call: Call) -> dict[str, Array]:
        def typical(array: Array) -> Array:
            return jnp.broadcast_to(array.mean(0), array.shape)

        real, q = attention_of(call, rows), typical(call.q)
        alike = call._replace(q=q, k=q, ctx=call.ctx.with_keys(x=typical(call.ctx.keys.x)))
        same = attention_of(alike, rows)
        # What a whole row shares would pass for an effect of offset: only late rows reach far.
        own = same["unbiased"][:, jnp.arange(len(rows)), rows, None]
        return {
            "bias": real["bias"],
            "similarity": same["unbiased"] - own,
            "weight": same["attention"],
            "visible": real["visible"],
        }

    layers = map(of_layer, tapped(model, weights, example, ctx)["attention"])
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)


def added_vectors(
    model: Model, weights: Weights, example: Example, ctx: Context
) -> dict[str, Array]:
    """What the encoding adds to tokens of zeros: at the input, and before each layer's q and k."""
    seen = tapped(model, weights, example, ctx, tokens=jnp.zeros_like)
    zeros = jnp.zeros_like(seen["stream"][0])
    added = [c.encoding.qk_input(c.params, zeros, c.ctx) for c in seen["attention"]]
    vectors = jnp.stack([seen["stream"][0], *added]).astype(jnp.float32)
    return {"added": vectors[:, : len(zeros) - ctx.dims.causal]}


def rotated_channels(
    model: Model, weights: Weights, example: Example, ctx: Context, rows: Rows
) -> dict[str, Array]:
    """What `qkv` makes of each one-hot key at the true positions, as (L, Dh, Q, H, Dh)."""

    def of_layer(call: Call) -> Array:
        plain = call.ctx.with_keys(pos=call.ctx.keys.coords)

        def rotated(unit: Float[Array, "Dh"]) -> Array:
            keys = jnp.broadcast_to(unit, call.k.shape)
            _, k, _ = call.encoding.qkv(call.params, keys, keys, call.v, plain)
            return k[rows, :, : len(unit)]

        return jax.vmap(rotated)(jnp.eye(model.dims.head_width)).astype(jnp.float32)

    calls = tapped(model, weights, example, ctx)["attention"]
    return {"rotated": jnp.stack([of_layer(call) for call in calls])}


def shifted_attention(
    model: Model,
    weights: Weights,
    example: Example,
    ctx: Context,
    rows: Rows,
    shift: Float[Array, ""],
    rounds: Bool[Array, "2"],
) -> dict[str, Array]:
    """A float32 pass with `shift` added to every position.

    `rounds` says whether q and k, and whether the positions, are rounded to bfloat16.
    """

    def rounded(array: Array, wanted: Array) -> Array:
        # A compiler may skip a cast to bfloat16 and back, but not this.
        return jnp.where(wanted, jax.lax.reduce_precision(array, 8, 7), array)

    exact = dataclasses.replace(model.settings, dtype="float32")
    found = activations(
        dataclasses.replace(model, settings=exact),
        weights,
        example,
        ctx,
        rows,
        positions=lambda pos: rounded(pos + shift, rounds[1]),
        attention=lambda c: c._replace(q=rounded(c.q, rounds[0]), k=rounded(c.k, rounds[0])),
        hooked=lambda pair: tuple(rounded(array, rounds[0]) for array in pair),
    )
    return {"attention": found["attention"], "visible": found["visible"]}


def padding_pattern(
    model: Model, weights: Weights, example: Example, ctx: Context
) -> dict[str, Array]:
    """By layer, row and column, how far `block` on a crop is from `block` on the whole."""
    seen, patterns = tapped(model, weights, example, ctx), []
    for call, x in zip(seen["attention"], seen["stream"][:-1], strict=True):
        whole, x = call.ctx, x.astype(jnp.float32)
        inner = tuple(slice(side // 4, side - side // 4) for side in whole.grid)
        crop = whole.to_grid(x)[inner]
        small = whole.with_grid(crop.shape[:-1])
        padded = small.to_grid(call.encoding.block(call.params, small.from_grid(crop), small))
        real = whole.to_grid(call.encoding.block(call.params, x, whole))[inner]
        patterns.append(abs(real - padded).mean(-1))
    return {"pattern": jnp.stack(patterns)}


def answered(
    model: Model, weights: Weights, example: Example, ctx: Context, slots: Int[Array, "R"]
) -> dict[str, Array]:
    """Whether the model's own answer is right in every scored token, and its largest logit."""
    targets, _, scored = answer_of(example, len(slots))
    logits, answer = model.predict(weights, example, ctx, len(slots))
    return {"right": jnp.all(~scored | (answer == targets)), "largest": abs(logits).max()}
