"""Each faster way of computing gives what the plain way gives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import recipe_of

from pe_research.core import Context, Dims, attend, cudnn, make_key
from pe_research.encodings import parse_encoding
from pe_research.encodings.contextual.common import sum_from
from pe_research.training import microbatches, population
from pe_research.training.modalities.sequences import SequenceSampler
from pe_research.training.step import batch_loss, gradient
from pe_research.training.step_options import StepOptions

DIMS = Dims(width=16, heads=2, causal=True)
close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def attention_and_gradients(spec, dtype="float32", **options):
    """For 2 members by 3 examples of 7 tokens, which share their member's parameters."""
    encoding, random = parse_encoding(spec), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: encoding.params_at(encoding.init_all(make_key(0), DIMS), 0))
    params = jax.tree.map(lambda a: random.normal(size=(2, *a.shape)).astype(a.dtype), shapes)
    *qkv, d_out = jnp.asarray(random.normal(size=(4, 2, 3, 7, 2, 8)), dtype)

    def one(params, q, k, v):
        ctx = encoding.locate(params, Context.at(jnp.arange(7), DIMS, key=make_key(0)), 0)
        return attend(encoding, params, q, k, v, ctx, **options).out

    @jax.jit
    @jax.vmap
    def both(params, qkv, d_out):
        out, pull_back = jax.vjp(jax.vmap(one, (None, 0, 0, 0)), params, *qkv)
        return jax.tree.map(lambda a: a.astype(jnp.float32), (out, pull_back(d_out)))

    return both(params, qkv, d_out)


@pytest.mark.parametrize(("spec", "block"), [("rope", None), ("t5+transformer_xl", 3)])
def test_fused_attention_has_the_same_values_and_gradients(spec, block):
    fused = attention_and_gradients(spec, fused=True, query_block=block)
    jax.tree.map(close, fused, attention_and_gradients(spec))


@pytest.mark.parametrize(
    ("scheme", "differs"),
    [("randomized(max_position=64)", True), ("randomized(distances=True)", False)],
)
def test_transformer_xl_is_the_same_on_long_inputs(monkeypatch, scheme, differs):
    short = attention_and_gradients(f"{scheme}+transformer_xl", query_block=3)
    monkeypatch.setattr("pe_research.encodings.sequence.transformer_xl._LONG", 0)
    long = attention_and_gradients(f"{scheme}+transformer_xl", query_block=3)
    for actual, expected in zip(*map(jax.tree.leaves, (long, short)), strict=True):
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
    assert (long[0] != short[0]).any() == differs


def test_sums_over_keys_cross_the_ends_of_runs():
    terms = np.random.default_rng(0).normal(size=(2, 3, 70)).astype(np.float32)
    close(jax.jit(sum_from)(terms), terms[..., ::-1].cumsum(-1, np.float64)[..., ::-1])


class StandIn:
    """Has cuDNN's limits, on top of JAX's plain attention."""

    def __init__(self, monkeypatch, fault=lambda q, k, v, bias: (q, k, v, bias)):
        self.batches, self.fault = set(), fault
        monkeypatch.setattr(cudnn, "_on_one_gpu", lambda: True)
        monkeypatch.setattr(cudnn, "_kernel", self.kernel)
        monkeypatch.setattr(
            cudnn, "_passes_trial", functools.cache(cudnn._passes_trial.__wrapped__)
        )

    def kernel(self, q, k, v, bias):
        assert q.dtype == jnp.bfloat16 and q.shape[1] % 2 == k.shape[1] % 2 == 0
        assert bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1])
        self.batches.add(len(q))
        inputs = (a.astype(jnp.float32) for a in self.fault(q, k, v, bias))
        return jax.nn.dot_product_attention(*inputs, scale=1.0).astype(q.dtype)


def test_cudnn_gets_members_and_examples_as_one_batch(monkeypatch):
    plain = attention_and_gradients("t5", "bfloat16")
    kernel = StandIn(monkeypatch)
    fused = attention_and_gradients("t5", "bfloat16", fused=True)
    assert 2 * 3 in kernel.batches
    for actual, expected in zip(*map(jax.tree.leaves, (fused, plain)), strict=True):
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "fault",
    [
        lambda q, k, v, bias: (q, k, v, jax.lax.stop_gradient(bias)),
        lambda q, k, v, bias: (q, k, v, jax.lax.reduce_precision(bias, 8, 7)),
        lambda *_: 1 / 0,
    ],
    ids=["drops a gradient", "rounds the bias", "refuses"],
)
def test_a_cudnn_that_fails_its_trial_is_not_used(monkeypatch, fault):
    StandIn(monkeypatch, fault)
    assert not cudnn.suits(*jnp.zeros((3, 7, 2, 8), jnp.bfloat16), jnp.zeros((2, 7, 7)))


def test_logits_that_would_show_through_the_mask_of_cudnn_give_nan(monkeypatch):
    StandIn(monkeypatch)
    q, rest = jnp.ones((2, 1, 8), jnp.bfloat16), (jnp.zeros((1, 1, 1)), jnp.tri(2, dtype=bool))
    attention = jax.jit(cudnn.cudnn_attention)
    assert cudnn.suits(q, q, q, rest[0]) and (attention(q, q, q, *rest) == 1).all()
    assert np.isnan(attention(q, 1e12 * q, q, *rest)).all()


@pytest.mark.parametrize(
    ("spec", "dtype"), [("rope", "float32"), ("shaw", "bfloat16"), ("xpos", "bfloat16")]
)
def test_cudnn_is_not_tried_unless_the_dtype_and_the_encoding_allow(monkeypatch, spec, dtype):
    kernel = StandIn(monkeypatch)
    jax.eval_shape(lambda: attention_and_gradients(spec, dtype, fused=True))
    assert not kernel.batches


@dataclasses.dataclass(frozen=True)
class InPairs(StepOptions):
    def micro_batch(self, *_):
        return 2


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("randomized(per_layer=True, distances=True)+transformer_xl(dropout=0.1)", InPairs()),
        ("randomized(per_example=True)+rope", StepOptions(remat=True)),
        pytest.param("seqpe", InPairs(), marks=pytest.mark.slow),  # It adds a loss of its own.
    ],
)
def test_tactics_change_no_gradient(spec, options, monkeypatch):
    monkeypatch.setattr("pe_research.training.step_options._ROWS_RECOMPUTED", 5)
    recipe, key = recipe_of(encoding=spec), make_key(0)
    shapes, random = jax.eval_shape(recipe.model.init, key), np.random.default_rng(0)
    weights = jax.tree.map(lambda a: 0.3 * random.normal(size=a.shape).astype(a.dtype), shapes)

    @jax.jit
    def both(weights):
        given = (
            weights,
            SequenceSampler.of(recipe, 6, 8).batch(key, jnp.int32(5)),
            key,
            jnp.int32(3),
        )
        plain = jax.value_and_grad(functools.partial(batch_loss, recipe, 6), has_aux=True)
        return gradient(recipe, 6, options, *given), plain(*given)

    for actual, expected in zip(*map(jax.tree.leaves, both(weights)), strict=True):
        close(actual, expected)


def test_what_the_examples_share_is_computed_outside_the_loop():
    def function(weights, numbers):
        table = jnp.sin(weights)[jnp.argsort(weights)]
        return jnp.sum(table[0] * jnp.exp(numbers / 4)), numbers.sum()

    weights = jnp.array([2.0, 1.0])
    total = functools.partial(microbatches.summed_value_and_grad, function, count=6, size=2)
    (loop,) = (
        step for step in jax.make_jaxpr(total)(weights).eqns if step.primitive.name == "scan"
    )
    assert " exp " in str(loop) and not any(
        name in str(loop) for name in (" sin ", " cos ", "sort")
    )
    factor = np.exp(np.arange(6) / 4).sum()
    (value, numbers), grads = total(weights)
    close([value, numbers, *grads], [np.sin(1) * factor, 15, 0, np.cos(1) * factor])


def test_gradients_of_bfloat16_values_are_added_up_in_float32():
    def function(weight, numbers):
        return jnp.sum(weight.astype(jnp.bfloat16) * (numbers >= 0)).astype(jnp.float32), ()

    assert microbatches.summed_value_and_grad(function, jnp.ones(()), 1024, 1)[1] == 1024


@pytest.mark.parametrize(("cores", "batch", "size"), [(0, 128, 128), (1, 128, 8), (4, 100, 25)])
def test_a_micro_batch_divides_the_batch_and_grows_with_the_cores(cores, batch, size):
    assert StepOptions(cores).micro_batch(recipe_of(model__width=64), 40, batch) == size


@pytest.mark.parametrize(("seconds", "ahead"), [(0.001, range(64, 65)), (5.0, range(1, 2))])
def test_the_host_keeps_steps_queued_unless_they_are_slow(monkeypatch, seconds, ahead):
    done = []
    monkeypatch.setattr(population.time, "monotonic", lambda: seconds * len(done))
    queue = population._Queue(lambda: done.append(1))
    for step in range(300):
        queue.add([np.full((1, 2), step)])
    assert 300 - len(done) in ahead
    assert queue.drain()[:, 0, 0, 0].tolist() == list(range(300))
