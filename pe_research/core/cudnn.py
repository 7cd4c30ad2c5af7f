"""Attention with no bias by cuDNN, on a GPU and in bfloat16.

It is told of a causal mask or of padding by a flag and a length, so nothing has a row and a column
for each token. What it takes depends on its version and on the card. So each shape is first tried
on the device, and is used only if its values and gradients agree with ours.
"""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Int

from pe_research.core.encoding import Keys, Queries
from pe_research.core.softmax_attention import softmax_attention
from pe_research.core.tiled_attention import Pairs

_TOLERANCE = 0.03  # Of an array's norm. One rounding to bfloat16 is up to 0.004.


def suits(q: Queries, k: Keys, v: Keys, causal: bool) -> bool:
    """Its causal mask assumes that the first query is the first key."""
    fits = q.shape[1:] == v.shape[1:] and (len(q) == len(k) or not causal)
    is_possible = q.dtype == jnp.bfloat16 and fits and _on_one_gpu()
    return is_possible and _passes_trial(q.shape, k.shape, causal)


def cudnn_attention(q: Queries, k: Keys, v: Keys, length: Int[Array, ""], causal: bool) -> Queries:
    """Keys from `length` on are padding, which a causal mask hides from every real token."""
    # JAX trains on even lengths only.
    even = [jnp.pad(a, [(0, len(a) % 2), (0, 0), (0, 0)]) for a in (q, k, v)]
    *qkv, rows, keys = _aligned(*(a[None] for a in (*even, jnp.int32(len(q)), length)))
    lengths = {} if causal else {"query_seq_lengths": rows, "key_value_seq_lengths": keys}
    (out,) = _aligned(_kernel(*qkv, is_causal=causal, **lengths))
    return out[0, : len(q)].astype(jnp.float32)


def _on_one_gpu() -> bool:
    """The trial says nothing of a call that is split over several."""
    on_the_host = jax.config.jax_default_device == "cpu"  # type: ignore[attr-defined]
    return not on_the_host and jax.default_backend() == "gpu" and jax.local_device_count() == 1


def _kernel(*qkv: Array, **mask: Any) -> Array:
    return jax.nn.dot_product_attention(*qkv, scale=1.0, implementation="cudnn", **mask)


@custom_vmap
def _all_mapped(*arrays: Array) -> tuple[Array, ...]:
    return arrays


@_all_mapped.def_vmap
def _map_all(size: int, is_mapped: list[bool], *arrays: Array) -> Any:
    whole = (
        a if mapped else jnp.broadcast_to(a, (size, *a.shape))
        for a, mapped in zip(arrays, is_mapped, strict=True)
    )
    return _all_mapped(*whole), (True,) * len(arrays)


@jax.custom_vjp
def _aligned(*arrays: Array) -> tuple[Array, ...]:
    """The identity. Under `vmap` it maps all over axis 0, as JAX's rule for cuDNN assumes."""
    return _all_mapped(*arrays)


def _keeping_one(*arrays: Array) -> tuple[tuple[Array, ...], Array]:
    aligned = _aligned(*arrays)
    return aligned, aligned[0]


def _aligned_cotangents(primal: Array, cotangents: tuple[Array, ...]) -> tuple[Array | None, ...]:
    """A cotangent that all members share must still be mapped as its primal is."""
    return _all_mapped(primal, *cotangents[:3])[1:] + (None,) * len(cotangents[3:])


_aligned.defvjp(_keeping_one, _aligned_cotangents)


@functools.cache
def _passes_trial(q_shape: tuple[int, ...], k_shape: tuple[int, ...], causal: bool) -> bool:
    try:
        with ThreadPoolExecutor(1) as outside_any_trace:
            error = outside_any_trace.submit(_error, q_shape, k_shape, causal).result()
        outcome = f"its error is {error:.1%}"
    except Exception as refusal:  # Each layer, from JAX down to cuDNN, raises a kind of its own.
        error, outcome = np.inf, str(refusal)
    passes = bool(error < _TOLERANCE)
    verdict = "used" if passes else "not used"
    logging.getLogger(__name__).info("cuDNN is %s for queries %s: %s", verdict, q_shape, outcome)
    return passes


def _error(q_shape: tuple[int, ...], k_shape: tuple[int, ...], causal: bool) -> float:
    """The largest relative difference in the output or a gradient, mapped as in training.

    Two members have two random examples each: one is whole, and the other half padding.
    """
    random, keys = np.random.default_rng(0), k_shape[0]
    q, k, v = (random.normal(size=(2, 2, *shape)) for shape in (q_shape, k_shape, k_shape))
    inputs = [jnp.asarray(a, jnp.bfloat16) for a in (q / np.sqrt(q_shape[-1]), k, v)]
    lengths = jnp.array([keys, -(-keys // 2)])

    def by_us(q: Queries, k: Keys, v: Keys, length: Array, causal: bool) -> Queries:
        visible = jnp.tri(keys, dtype=bool) if causal else jnp.arange(keys) < length
        return softmax_attention(q, k, v, Pairs(jnp.broadcast_to(visible, (len(q), keys))))

    def results(attention: Callable[..., Array], *inputs: Array) -> list[Array]:
        batch = jax.vmap(functools.partial(attention, causal=causal))
        out, pull_back = jax.vjp(lambda *qkv: batch(*qkv, lengths), *inputs)
        return [a.astype(jnp.float32) for a in (out, *pull_back(inputs[0].astype(out.dtype)))]

    theirs, ours = (
        jax.jit(jax.vmap(functools.partial(results, attention)))(*inputs)
        for attention in (cudnn_attention, by_us)
    )
    errors = [
        jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(theirs, ours, strict=True)
    ]
    return float(np.max(errors))
