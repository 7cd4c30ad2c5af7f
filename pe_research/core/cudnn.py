"""`softmax_attention` by cuDNN, on a GPU and in bfloat16.

What cuDNN takes depends on its version and on the card. So each shape is first tried on the
device, and is used only if its values and gradients agree with ours.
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
from jaxtyping import Array, Bool, Float

from pe_research.core.encoding import Keys, Queries
from pe_research.core.softmax_attention import softmax_attention

_HIDDEN = -(2.0**40)  # cuDNN mishandles the difference of two numbers that are more negative.
_TOLERANCE = 0.03  # Of an array's norm. One rounding to bfloat16 is up to 0.004.


def suits(q: Queries, k: Keys, v: Keys, bias: Array) -> bool:
    is_possible = _on_one_gpu() and q.dtype == jnp.bfloat16 and q.shape[-1] == v.shape[-1]
    return is_possible and _passes_trial(q.shape, k.shape, bias.size > 1)


def cudnn_attention(
    q: Queries, k: Keys, v: Keys, bias: Float[Array, "#H #Q #K"], visible: Bool[Array, "Q K"]
) -> Queries:
    """Gives NaN, and so ends the run, if a hidden key could show through the mask."""
    rows, heads, keys = len(q), q.shape[1], len(k)
    is_safe = jnp.abs(q).max() * jnp.abs(k).max() * q.shape[-1] < -_HIDDEN / 2
    dtype = bias.dtype if bias.size > 1 else q.dtype  # A mask alone loses nothing in bfloat16.
    bias = jnp.where(visible, jnp.broadcast_to(bias, (heads, rows, keys)), _HIDDEN).astype(dtype)
    # With a bias, cuDNN trains on even lengths only.
    bias = jnp.pad(bias, [(0, 0), (0, 0), (0, keys % 2)], constant_values=_HIDDEN)
    bias = jnp.pad(bias, [(0, 0), (0, rows % 2), (0, 0)])
    q, k, v = (jnp.pad(a, [(0, len(a) % 2), (0, 0), (0, 0)]) for a in (q, k, v))
    out = _batch_attention(q[None], k[None], v[None], bias[None])[0, :rows]
    return jnp.where(is_safe, out.astype(jnp.float32), jnp.nan)


def _on_one_gpu() -> bool:
    """The trial says nothing of a call that is split over several."""
    return jax.default_backend() == "gpu" and jax.local_device_count() == 1


def _kernel(*q_k_v_bias: Array) -> Array:
    return jax.nn.dot_product_attention(*q_k_v_bias, scale=1.0, implementation="cudnn")


def _with_one_batch_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Folds each `vmap` into axis 0, since JAX's own rule can fail on a bias that is shared."""
    folded = custom_vmap(function)

    @folded.def_vmap
    def fold(size: int, is_mapped: list[bool], *arrays: Array) -> Any:
        whole = (
            a if mapped else jnp.broadcast_to(a, (size, *a.shape))
            for a, mapped in zip(arrays, is_mapped, strict=True)
        )
        results = folded(*(jax.lax.collapse(a, 0, 2) for a in whole))
        results = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return folded


# A `custom_vmap` cannot be differentiated, so the gradient is a second one.
@jax.custom_vjp
def _batch_attention(q: Array, k: Array, v: Array, bias: Array) -> Array:
    return _with_one_batch_axis(_kernel)(q, k, v, bias)


def _gradients(d_out: Array, *inputs: Array) -> tuple[Array, ...]:
    return jax.vjp(_kernel, *inputs)[1](d_out)


_batch_attention.defvjp(
    lambda *inputs: (_batch_attention(*inputs), inputs),
    lambda inputs, d_out: _with_one_batch_axis(_gradients)(d_out, *inputs),
)


@functools.cache
def _passes_trial(q_shape: tuple[int, ...], k_shape: tuple[int, ...], has_bias: bool) -> bool:
    try:
        with ThreadPoolExecutor(1) as outside_any_trace:
            error = outside_any_trace.submit(_error, q_shape, k_shape, has_bias).result()
        outcome = f"its error is {error:.1%}"
    except Exception as refusal:  # Each layer, from JAX down to cuDNN, raises a kind of its own.
        error, outcome = np.inf, str(refusal)
    passes = bool(error < _TOLERANCE)
    verdict = "used" if passes else "not used"
    logging.getLogger(__name__).info("cuDNN is %s for queries %s: %s", verdict, q_shape, outcome)
    return passes


def _error(q_shape: tuple[int, ...], k_shape: tuple[int, ...], has_bias: bool) -> float:
    """The largest relative difference in the output or a gradient, on two random examples."""
    (rows, heads, width), random = q_shape, np.random.default_rng(0)
    q, k, v = (random.normal(size=(2, *shape)) for shape in (q_shape, k_shape, k_shape))
    inputs = [jnp.asarray(a, jnp.bfloat16) for a in (q / np.sqrt(width), k, v)]
    if has_bias:  # Far from 0, so that a bias rounded to bfloat16 would fail.
        inputs.append(
            jnp.asarray(random.normal(-100, 1, (2, heads, rows, k_shape[0])), jnp.float32)
        )
    visible = random.random((rows, k_shape[0])) < 0.7
    visible[:, :2] = True

    @functools.partial(jax.jit, static_argnums=0)
    def results(attention: Callable[..., Array], inputs: list[Array], visible: Array) -> Any:
        rest = [visible] if has_bias else [jnp.zeros((1, 1, 1)), visible]
        out, pull_back = jax.vjp(jax.vmap(lambda *one: attention(*one, *rest)), *inputs)
        return [a.astype(jnp.float32) for a in (out, *pull_back(inputs[0].astype(out.dtype)))]

    theirs, ours = (results(f, inputs, visible) for f in (cudnn_attention, softmax_attention))
    errors = [
        jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(theirs, ours, strict=True)
    ]
    return float(np.max(errors))
