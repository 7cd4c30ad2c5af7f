"""Compares fused attention with plain attention, on the device."""

import contextlib
import functools
import logging
import logging.handlers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pe_research.core import Context, Dims, attend, cudnn, make_key
from pe_research.doctor.findings import DISTRUST, Check, Fault, difference
from pe_research.doctor.privacy import censored
from pe_research.encodings import parse_encoding
from pe_research.models import ModelSettings
from pe_research.models.precision import products

_TOKENS = (64, 1100)  # The second is more than one tile on any device, and not whole tiles.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03}  # One rounding to bfloat16 is up to 0.004.
_ENCODINGS = {"no bias": "none", "a learned bias and dropout": "t5"}
_EXAMPLES, _HEADS, _HEAD_WIDTH = 2, 2, 32


def checks() -> list[Check]:
    return [
        Check("attention", functools.partial(_compare, dtype, tokens), DISTRUST)
        for dtype in _TOLERANCES
        for tokens in _TOKENS
    ]


def _compare(dtype: str, tokens: int) -> str:
    errors = {
        f"{mask} with {bias}": _error(spec, dtype, tokens, mask == "causal")
        for mask in ("causal", "not causal")
        for bias, spec in _ENCODINGS.items()
    }
    text, allowed = f"fused against plain, {dtype}, {tokens} tokens", _TOLERANCES[dtype]
    if wrong := [f"{e:.0e} if {case}" for case, e in errors.items() if not e < allowed]:
        raise Fault(f"{text}: {', '.join(wrong)}, where {allowed:.0e} is allowed.")
    return f"{text}: at most {max(errors.values()):.0e}"


def _error(spec: str, dtype: Any, tokens: int, causal: bool) -> float:
    """In the output and in every gradient, for a batch that shares the encoding's parameters."""
    encoding, random = parse_encoding(spec), np.random.default_rng(0)
    dims = Dims(width=_HEADS * _HEAD_WIDTH, heads=_HEADS, causal=causal)
    shapes = jax.eval_shape(lambda: encoding.init_all(make_key(0), dims))
    tree = jax.tree.map(lambda a: random.normal(size=a.shape).astype(a.dtype), shapes)
    shape = 4, _EXAMPLES, tokens, _HEADS, _HEAD_WIDTH
    *q_k_v, d_out = random.normal(size=shape).astype(jnp.dtype(dtype))

    def one(fused: bool, tree: Any, *q_k_v: Array) -> Array:
        params = encoding.params_at(tree, layer=0)
        drawn = {"key": make_key(0), "attention_dropout": 0.1 * encoding.overrides("bias")}
        ctx = encoding.locate(params, Context.at(jnp.arange(tokens), dims, **drawn), layer=0)
        q, k, v = q_k_v
        return attend(encoding, params, q, k, v, ctx, fused=fused).out

    def results(fused: bool, d_out: Array, *inputs: Any) -> list[Array]:
        out, pull_back = jax.vjp(jax.vmap(functools.partial(one, fused), (None, 0, 0, 0)), *inputs)
        return jax.tree.leaves([out, pull_back(d_out)])

    both = jax.jit(lambda *arguments: [results(fused, *arguments) for fused in (True, False)])
    with products(ModelSettings(dtype=dtype)):
        return difference(*both(d_out, tree, *q_k_v))


@contextlib.contextmanager
def cudnn_verdicts() -> Iterator[list[logging.LogRecord]]:
    """What is logged of whether cuDNN is used. It is kept from the terminal, being uncensored."""
    logger = logging.getLogger(cudnn.__name__)
    handler = logging.handlers.BufferingHandler(2**31)
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


def cudnn_checks(verdicts: list[logging.LogRecord]) -> list[Check]:
    """Doing without cuDNN is slower but no fault."""

    def summary() -> str:
        said = sorted({censored(each.getMessage()) for each in verdicts})
        return "; ".join(said) or "not tried on these devices"

    return [Check("cuDNN", summary, DISTRUST)] if verdicts or jax.default_backend() == "gpu" else []
