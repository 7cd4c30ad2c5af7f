"""Identities and refusals of the classic encodings, which reference values do not cover."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_research.core import Context, Dims, Setup, UsageError, attend, make_key
from pe_research.core.attention import attention_weights
from pe_research.encodings import parse_encoding
from pe_research.encodings.sequence.alibi import slopes
from pe_research.encodings.sequence.t5 import bucket
from pe_research.encodings.sequence.transformer_xl import kept_channels

DECODER = Dims(width=16, heads=2, layers=2, causal=True, train_tokens=8)
ENCODER = dataclasses.replace(DECODER, causal=False)
Q, K, V = np.random.default_rng(0).normal(size=(3, 12, 2, 8)).astype(np.float32)


def start(spec, dims=DECODER, **given):
    """A single method, its first parameters with `given` in place, and a context."""
    (encoding,) = parse_encoding(spec).parts
    encoding.check(Setup(dims=dims, span=len(K)))
    params = encoding.params_at(encoding.init_all(make_key(0), dims), 0) | given
    return encoding, params, Context.at(np.arange(len(K)), dims, layer=0)


def weights(spec, dims=DECODER, q=Q, **given):
    @jax.jit
    def run():
        encoding, params, ctx = start(spec, dims, **given)
        return attention_weights(encoding, params, q, K, V, ctx)[0]

    return np.asarray(run())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    ("spec", "given", "same"),
    [
        ("p_rope(fraction=1)", {}, "rope"),
        ("xpos(scale_base=1e9)", {}, "rope"),
        ("fope(gain=0, all_pairs=True, train_length=9999)", {}, "rope(layout='half')"),
        ("kerple(variant='power', floor=0.001)", {"a": slopes(2), "p": np.ones(2)}, "alibi"),
        ("bam(start='alibi', ssmax='off', shared=True)", {}, "alibi"),
        ("shaw(values='tied')", {}, "shaw"),
    ],
)
def test_a_special_case_is_another_method(spec, given, same):
    assert_close(weights(spec, **given), weights(same))


def test_t5_buckets_and_scale():
    assert bucket(jnp.array([4.0, 19, 20, 500]), 8, 20, True).tolist() == [4, 7, 7, 7]
    both_ways = bucket(jnp.array([0.0, -1, -9, 9, 16, 32, 64, 90, 91]), 32, 128, False)
    assert both_ways.tolist() == [0, 17, 24, 8, 10, 12, 14, 14, 15]
    assert_close(weights("t5(unscaled=True)"), weights("t5", q=Q * 8**0.5))
    assert parse_encoding("t5+rope") == parse_encoding("rope+t5")


def test_split_alibi_heads_each_see_one_side():
    left, right = weights("alibi(split=True)", ENCODER) > 0
    np.testing.assert_array_equal([left, right.T], [np.tri(len(K))] * 2)


def test_blockwise_xpos_sees_the_block_before_and_no_further():
    seen = weights("xpos(blockwise=True)")[0] > 0
    assert seen.argmax(axis=1).tolist() == [0] * 8 + [4] * 4


@pytest.mark.parametrize(
    ("beyond", "rows"),
    [("clamp", np.minimum(np.arange(12), 7)), ("interpolate", np.linspace(0, 7, 12))],
)
def test_learned_rows_beyond_the_training_length(beyond, rows):
    encoding, params, ctx = start(f"learned(beyond={beyond!r})", ENCODER)
    assert len(params["table"]) == ENCODER.train_tokens
    assert_close(encoding.embed({"table": jnp.arange(8.0)[:, None]}, 0, ctx)[:, 0], rows)


def test_transformer_xl_drops_the_same_channels_at_the_same_distance():
    kept = np.asarray(kept_channels(make_key(0), jnp.array([[0.0, 1, -1], [-0.0, 1, 2]]), 64, 0.5))
    assert (kept[0] == kept[1]).all(axis=-1).tolist() == [True, True, False]
    assert (kept[0, 1] != kept[0, 2]).any()


@pytest.mark.parametrize(
    ("spec", "given", "moving"),
    [
        ("kerple(variant='power')", {"a": -np.ones(2), "p": np.array([-1.0, 3])}, "ap"),
        ("bam(learn_location=True)", {"shape": np.array([-20.0, -1])}, ["shape", "loc"]),
    ],
)
def test_parameters_at_their_limits_still_get_a_finite_gradient(spec, given, moving):
    encoding, params, ctx = start(spec, **given)
    grads = jax.jit(jax.grad(lambda p: attend(encoding, p, Q, K, V, ctx).out.sum()))(params)
    assert all(np.isfinite(grad).all() for grad in grads.values())
    assert all(np.all(grads[name] != 0) for name in moving)


def test_simple_aft_averages_the_past_even_with_huge_keys():
    encoding, params, ctx = start("aft(window=0)")
    out = jax.jit(lambda k: attend(encoding, params, 0 * Q, k, V, ctx).out)
    assert_close(out(K)[0], V[0] / 2)
    assert_close(out(K)[-1], np.sum(np.exp(K) * V, 0) / np.exp(K).sum(0) / 2)
    assert np.isfinite(jax.jit(jax.grad(lambda k: out(k).sum()))(1000 * K)).all()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("t5(buckets=2)", "at least 3 buckets"),
        ("t5(max_distance=16)", "must be above"),
        ("p_rope(fraction=0.1)", "rotates no pair"),
        ("randomized+xpos(scale_base=8)", "overflow"),
        ("kerple(variant='power', floor=2)", "at most 2"),
        ("sandwich(sinusoid_width=5)", "even"),
        ("convergent(slopes=[1])", "each of 2 heads"),
        ("fope(train_length=6)", "no pair"),
        ("fope(all_pairs=True)", "no effect"),
        ("alibi(split=True)", "needs an encoder"),
        ("learned(beyond='clamp', max_position=64)", "neither"),
        ("randomized+learned(beyond='interpolate')", "neither"),
        ("learnable_fourier(groups=2)", "divide"),
        ("randomized+learnable_fourier(normalized=True)", "does not bound"),
        ("randomized+aft", "max_position=2048"),
        ("aft(window=0, max_position=64)", "no table"),
        ("randomized+aft(window=0)", "reads no positions"),
        ("aft+rope", "different layers"),
    ],
)
def test_a_use_that_cannot_work_is_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        parse_encoding(spec).check(Setup(dims=DECODER, span=len(K)))
