"""Each law returns None if it holds, or else says in plain words what failed and where."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.checking.subject import QUERY_BLOCK, Subject, hasty_jit
from pe_research.core import Context, Example, make_key
from pe_research.core.attention import attention_weights
from pe_research.core.spec import SOURCES, source_file
from pe_research.models import Weights

_ROUNDING = 1e-5
_FAR = 100_000


class Inapplicable(Exception):
    pass


def own_frame(frames: Iterable[tuple[str, int | None]]) -> str:
    """The first of `frames` that is in the file of a method or a task."""
    files = {str(source_file(module)) for module in SOURCES}
    return next((f" at {Path(file).name}:{line}" for file, line in frames if file in files), "")


def _differs(found: Any, expected: Any) -> np.ndarray:
    return ~np.isclose(found, expected, rtol=_ROUNDING, atol=_ROUNDING)


def _first_difference(found: Float[np.ndarray, "R C"], expected: Float[np.ndarray, "R C"]) -> str:
    rows = np.flatnonzero(_differs(found, expected).any(-1))
    if not len(rows):
        return ""
    return f"the logits of answer token {rows[0]} by {abs(found - expected)[rows[0]].max():.1e}"


def no_leak_from_the_future(s: Subject) -> str | None:
    if s.kind != "decoder":
        raise Inapplicable

    def in_training(weights: Weights, example: Example) -> Float[Array, "R C"]:
        return s.checked_training_logits(weights, example)[1]

    others = (s.example.tokens + 1) % s.model.output_vocab
    for when, logits_of in [("", s.dense), (" in training", in_training)]:
        expected = np.asarray(logits_of(s.weights, s.example))
        for first in range(s.slots):
            later = np.arange(len(s.example.tokens)) >= s.example.answer_start + first
            tokens: Any = np.where(later, others, s.example.tokens)
            logits = np.asarray(logits_of(s.weights, dataclasses.replace(s.example, tokens=tokens)))
            if where := _first_difference(logits[: first + 1], expected[: first + 1]):
                return (
                    f"The future leaks{when}: changing answer tokens {first} and later moves "
                    f"{where}. A query may use only the keys in ctx.visible."
                )
    return None


def cache_agrees(s: Subject) -> str | None:
    if s.kind != "decoder":
        raise Inapplicable

    def stepwise(weights: Weights, example: Example) -> Float[Array, "R C"]:
        apply = functools.partial(s.model.network.apply, {"params": weights})
        ctx = s.model.reread(weights, s.context(example))

        def so_far(slot: Array) -> Any:
            return ctx.with_keys(ids=jnp.where(ctx.keys.index <= slot, ctx.keys.ids, s.model.blank))

        def step(cache: Any, slot: Array) -> tuple[Any, Array]:
            logits, cache = apply(so_far(slot).rows(slot, 1), cache)
            return cache, logits[0]

        slots = example.answer_start - 1 + jnp.arange(s.slots)
        return jax.lax.scan(step, apply(so_far(slots[0]))[1], slots)[1]

    where = _first_difference(np.asarray(hasty_jit(stepwise)(s.weights, s.example)), s.expected)
    return where and (
        f"Decoding with the KV cache differs from the full pass: it moves {where}. Queries are "
        "then a single row, so take their positions from ctx.queries, and use no later key."
    )


def blocks_agree(s: Subject) -> str | None:
    if not _differs(s.padded_in_blocks, s.expected).any():
        return None
    where = _first_difference(s.logits_with(s.example, query_block=QUERY_BLOCK), s.expected)
    return where and (
        f"Attention in blocks of {QUERY_BLOCK} queries moves {where}. "
        "A row must not depend on its index in the block, or on other queries."
    )


def padding_changes_nothing(s: Subject) -> str | None:
    if s.kind == "vit":
        raise Inapplicable
    hint = "Use ctx.length and ctx.keys.valid, not the size of an array."
    loss, padded_loss = s.unpadded_loss(), s.gradients(s.weights)[0]
    if _differs(padded_loss, loss):
        return f"Padding changes the loss from {loss:.6f} to {padded_loss:.6f}. {hint}"
    if not _differs(s.padded_in_blocks, s.expected).any():
        return None
    # The fault may show only in blocks, so those are compared too.
    in_blocks = s.logits_with(s.example, query_block=QUERY_BLOCK)
    dense = np.asarray(s.dense(s.weights, s.padded_example))
    where = _first_difference(dense, s.expected) or _first_difference(s.padded_in_blocks, in_blocks)
    return where and f"Padding moves {where}. {hint}"


def padding_may_be_anywhere(s: Subject) -> str | None:
    example = s.padded_example
    if s.kind == "vit" or example.length == len(example.tokens):
        raise Inapplicable
    real, padding = np.split(np.arange(len(example.tokens)), [int(example.length)])
    middle = (int(example.answer_start) - s.model.separators) // 2
    for side, slot in [("on the left", 0), ("in the middle", middle)]:
        order = np.insert(real, slot, padding).astype(np.int32)
        if where := _first_difference(s.arranged(example, order), s.expected):
            return (
                f"Padding {side} moves {where}. Use ctx.length, not the size of an array, and "
                "index the second axis of a tag for pairs by ctx.origin."
            )
    return None


def documents_stay_apart(s: Subject) -> str | None:
    """Under a document mask, with and without an anchor, wherever the second document begins."""
    if s.kind == "vit" or not s.with_packing:
        raise Inapplicable
    example, index = s.padded_example, np.arange(len(s.padded_example.tokens))
    first_row = int(example.answer_start) - s.model.separators
    borders = {first_row // 2, first_row - 1, first_row, first_row + s.slots // 2}
    others: list[Any] = [(example.tokens + 1) % s.model.blank, 0 * index, 0 * index + s.model.blank]
    for border, anchor in itertools.product(sorted(borders), (0, 2)):
        documents = np.where(index < anchor, 0, 1 + (index >= border)).astype(np.int32)
        expected = s.arranged(example, documents=documents)
        for changed, other in itertools.product((1, 2), others):
            tokens: Any = np.where(documents == changed, other, example.tokens).astype(np.int32)
            logits = s.arranged(dataclasses.replace(example, tokens=tokens), documents=documents)
            may_move = documents[first_row : first_row + s.slots, None] == changed
            if where := _first_difference(np.where(may_move, expected, logits), expected):
                return (
                    f"A packed document leaks through a document mask: changing it moves {where}, "
                    "in another. Mix tokens only where ctx.may_read allows, or declare "
                    'mixes_tokens = "anywhere" to refuse such masks.'
                )
    return None


def shift_changes_nothing(s: Subject) -> str | None:
    # Every part must claim it: one that reads no position may still read a rotated query.
    claimed = all(part.shift_invariant for part in s.encoding.parts)
    if not claimed or s.encoding.overrides("positions"):
        raise Inapplicable
    moved = s.moved(s.weights, s.example, np.ones(s.model.dims.axes), 7.0)
    where = _first_difference(np.asarray(moved), s.expected)
    if where:
        return f"It claims shift_invariant, but adding 7 to every position moves {where}."
    # float32 angles are too coarse out there to ask for equal logits.
    if not np.isfinite(
        s.moved(s.weights, s.example, np.ones(s.model.dims.axes), float(_FAR))
    ).all():
        return f"It claims shift_invariant, but is not finite at positions from {_FAR:,}."
    return None


def both_axes_are_read(s: Subject) -> str | None:
    if s.kind != "vit":
        raise Inapplicable
    rows, columns = (
        _differs(s.moved(s.weights, s.example, scale, 0.0), s.expected).any()
        for scale in 1 - np.eye(2)
    )
    if rows == columns:
        return None
    return (
        f"It reads a patch's {'row but not its column' if rows else 'column but not its row'}. "
        "On a grid, positions and distances have two axes."
    )


def works_without_a_class_token(s: Subject) -> str | None:
    """Only traced. The other laws have a class token, which is the harder case."""
    if s.kind != "vit":
        raise Inapplicable
    model = dataclasses.replace(
        s.model, settings=dataclasses.replace(s.model.settings, pool="mean")
    )
    ctx = Context.of(s.example, model.dims, key=make_key(2), example_key=make_key(3), train=True)
    try:
        jax.eval_shape(lambda: model.logits(model.init(make_key(0)), s.example, ctx, s.slots))
    except (TypeError, ValueError) as error:
        return (
            f"With mean pooling, its shapes do not fit: {str(error).splitlines()[0]} There is a "
            "class token only if ctx.dims.class_token."
        )
    return None


def gradients_are_finite(s: Subject) -> str | None:
    for when, weights in [("at the start", s.initial_weights), ("after the start", s.weights)]:
        _, grads = s.gradients(weights)
        bad = [name for name, grad in grads.items() if not np.isfinite(grad).all()]
        if bad:
            name = next((name for name in bad if name.startswith("encoding/")), bad[0])
            return (
                f"The gradient of {name} is NaN or infinite {when}. Look for a log, root, power "
                "or division at 0, even in a branch that is masked or in padding."
            )
    return None


def parameters_get_gradients(s: Subject, folder: str = r"encoding/\w+/") -> str | None:
    """Those below `folder`, in any one layer: the last layer's may feed nothing."""
    scale = math.sqrt(2)
    (_, grads), (_, scaled) = s.gradients(s.weights), s.gradients(s.weights, scale)
    own = {path: path[found.end() :] for path in grads if (found := re.match(folder, path))}
    if not own:
        raise Inapplicable

    def learns(path: str) -> bool:
        # A gradient that cancels, as that of a constant added to a row of logits does, leaves
        # rounding errors. Unlike a small true gradient, those do not scale with the loss.
        error = np.linalg.norm(scaled[path] / scale - grads[path])
        return bool(np.isnan(error) or error < 0.01 * np.linalg.norm(grads[path]))

    learning = {name for path, name in own.items() if learns(path)}
    idle = sorted(set(own.values()) - learning - set(s.encoding.no_gradient))
    if not idle:
        return None
    return (
        f"No gradient reaches {', '.join(idle)}, even away from the initial values. Use it or "
        "remove it. A method may instead name it in no_gradient."
    )


def indices_are_in_range(s: Subject) -> str | None:
    """At the longest length that the method accepts, and in training, where schemes draw more."""
    size = s.tokens(s.long_example)
    for error, logits in (s.checked_long_logits(), s.checked_training_logits(s.weights, s.example)):
        if message := error.get():
            frames = getattr(getattr(error.get_exception(), "traceback_info", None), "frames", ())
            where = own_frame((frame.file_name, frame.line_num) for frame in frames)
            return (
                f"An index is out of range{where}, where JAX would clamp it silently: "
                f"{message.strip()} Clip it, or have `check` refuse {size} tokens."
            )
        if not np.isfinite(logits).all():
            return f"The logits are not finite at {size} tokens, which `check` accepts."
    return None


def bfloat16_keeps_positions(s: Subject) -> str | None:
    hint = "bfloat16 cannot tell 256 from 257: form angles and distances in float32."

    # The same numbers in both precisions, so that only the method's rounding shows. They are
    # rounded on the host, as XLA would skip a rounding that is widened again.
    dims = s.model.dims
    shape = 4, s.tokens(s.long_example), max(dims.width, dims.attention_width)
    drawn = np.random.default_rng(0).normal(size=shape).astype(jnp.bfloat16)

    def last_rows(dtype: Any, weights: Weights, example: Example) -> Float[Array, "H Q K"]:
        layer = min((part.layers[0] for part in s.encoding.parts if part.layers), default=0)
        encoding, tree, size = s.encoding.at_layer(layer), weights["encoding"], s.tokens(example)
        params, ctx = encoding.params_at(tree, layer), s.context(example)
        at_input = s.encoding.locate(tree["shared"], ctx, None)
        x, *qkv = jnp.asarray(drawn, dtype)
        x = x[:, : dims.width]
        q, k, v = (a[:, : dims.attention_width].reshape(size, dims.heads, -1) for a in qkv)
        ctx = encoding.locate(params, ctx, layer)
        ctx = ctx.with_keys(x=x, state=s.encoding.start_state(tree["shared"], at_input))
        ctx = ctx.replace(kernels=jnp.stack([jnp.eye(dims.width, dims.attention_width)] * 2))
        return attention_weights(encoding, params, q[-16:], k, v, ctx.rows(size - 16, 16))[0]

    def moved(weights: Weights, example: Example) -> Float[Array, "H"]:
        rounded, exact = (last_rows(dtype, weights, example) for dtype in (jnp.bfloat16, float))
        return abs(rounded - exact).sum(-1).mean(-1) / 2

    program = str(s.moved.trace(s.weights, s.example, np.ones(s.model.dims.axes), 0.0).jaxpr)
    if "f16[" in program:
        return f"It rounds to 16 bits even in a float32 model. {hint}"
    share = np.asarray(hasty_jit(moved)(s.weights, s.long_example))
    if not share.max() < 0.03:
        return (
            f"Position is lost in bfloat16: near token {s.tokens(s.long_example)}, head "
            f"{share.argmax()} moves {share.max():.0%} of its attention. {hint}"
        )
    settings = dataclasses.replace(s.model.settings, dtype="bfloat16")
    logits = s.logits_with(s.example, settings=settings)
    # bfloat16 keeps 8 bits, and a few dozen roundings add up.
    error = np.linalg.norm(logits - s.expected) / np.linalg.norm(s.expected)
    return None if error < 0.05 else f"In bfloat16 the logits move by {error:.0%}. {hint}"


LAWS: dict[str, Callable[[Subject], str | None]] = {
    "no leak from the future": no_leak_from_the_future,
    "cached decoding": cache_agrees,
    "query blocks": blocks_agree,
    "padding": padding_changes_nothing,
    "padding anywhere": padding_may_be_anywhere,
    "packed documents": documents_stay_apart,
    "shift invariance": shift_changes_nothing,
    "both axes": both_axes_are_read,
    "mean pooling": works_without_a_class_token,
    "indices in range": indices_are_in_range,
    "finite gradients": gradients_are_finite,
    "every parameter learns": parameters_get_gradients,
    "bfloat16": bfloat16_keeps_positions,
}
# Blocks are tried with dropout, whose masks follow the slots. Our models put all padding last.
BLOCK_LAWS = {law: test for law, test in LAWS.items() if law != "padding anywhere"} | {
    "every parameter learns": functools.partial(parameters_get_gradients, folder=r"block\d+/")
}
