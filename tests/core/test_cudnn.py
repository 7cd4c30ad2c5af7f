"""cuDNN is called in its cheap form, and only where it agrees with our own attention."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attending import attention_and_gradients
from jax._src.cudnn import fused_attention_stablehlo

from pe_research.core import cudnn
from pe_research.core.host import on_the_host

HALF = jnp.zeros((3, 7, 2, 8), jnp.bfloat16)


class StandIn:
    """JAX's plain attention, in the place of cuDNN's."""

    def __init__(self, monkeypatch, fault=lambda *qkv, **mask: (qkv, mask)):
        self.masks, self.fault = [], fault
        monkeypatch.setattr(cudnn, "_on_one_gpu", lambda: True)
        monkeypatch.setattr(cudnn, "_kernel", self.kernel)
        trial = functools.cache(cudnn._passes_trial.__wrapped__)
        monkeypatch.setattr(cudnn, "_passes_trial", trial)

    def kernel(self, *qkv, **mask):
        self.masks.append(mask)
        qkv, mask = self.fault(*qkv, **mask)
        wide = (a.astype(jnp.float32) for a in qkv)
        return jax.nn.dot_product_attention(*wide, scale=1.0, **mask).astype(jnp.bfloat16)


@pytest.mark.parametrize("causal", [True, False])
def test_a_flag_or_the_lengths_give_our_values(monkeypatch, causal):
    found = functools.partial(attention_and_gradients, "rope", "bfloat16", causal=causal)
    plain, kernel = found(lengths=[7, 2, 5]), StandIn(monkeypatch)
    fused = found(lengths=[7, 2, 5], fused=True)
    assert [mask["is_causal"] for mask in kernel.masks] == [causal] * 2  # The trial, and the use.
    for actual, expected in zip(*map(jax.tree.leaves, (fused, plain)), strict=True):
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("causal", [True, False])
def test_the_real_call_is_one_pass_each_way_with_nothing_dense(monkeypatch, causal):
    """JAX's own rules batch and differentiate it. Only the card and the library are pretended."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)

    def loss(q, k, v):  # The members share the lengths, and the examples share the keys.
        attention = functools.partial(cudnn.cudnn_attention, causal=causal)
        return jax.vmap(attention, (1, None, 1, 0))(q, k, v, jnp.array([7, 2, 5])).sum()

    q, k = jnp.zeros((4, 7, 3, 2, 8), jnp.bfloat16), jnp.zeros((4, 7, 2, 8), jnp.bfloat16)
    traced = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2)))).trace(q, k, q)
    calls = re.findall(r"= dot_product_attention_(fwd|bwd)", str(traced.jaxpr))
    assert calls == ["fwd", "bwd"]
    assert "bf16[12,8,2,8]" in str(traced.jaxpr) and ",8,8]" not in str(traced.jaxpr)


@pytest.mark.parametrize(
    "fault",
    [
        lambda q, k, v, **mask: ((q, jax.lax.stop_gradient(k), v), mask),
        lambda *qkv, **mask: (qkv, {}),
        lambda *_, **__: 1 / 0,
    ],
    ids=["drops a gradient", "reads the padding", "refuses"],
)
def test_a_cudnn_that_fails_its_trial_is_not_used(monkeypatch, fault):
    StandIn(monkeypatch, fault)
    assert not cudnn.suits(*HALF, causal=False)


@pytest.mark.parametrize(
    ("spec", "dtype", "options"),
    [
        ("rope", "float32", {}),
        *((s, "bfloat16", {}) for s in ("shaw", "xpos", "alibi", "sliding_window(window=3)")),
        ("rope", "bfloat16", {"dropout": 0.1}),
        ("rope", "bfloat16", {"query_block": 3}),
    ],
)
def test_cudnn_is_not_tried_where_a_flag_cannot_say_all(monkeypatch, spec, dtype, options):
    kernel = StandIn(monkeypatch)
    jax.eval_shape(lambda: attention_and_gradients(spec, dtype, fused=True, **options))
    assert not kernel.masks


def test_what_is_traced_for_the_host_leaves_the_card_alone(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cudnn, "_passes_trial", lambda *_: True)
    assert cudnn.suits(*HALF, causal=True)
    with on_the_host():
        assert not cudnn.suits(*HALF, causal=True)
