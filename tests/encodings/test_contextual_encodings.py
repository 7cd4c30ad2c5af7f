"""Identities of the contextual encodings, for what the reference values do not cover."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_research.core import Context, Dims, Setup, UsageError, attend, make_key
from pe_research.core.attention import attention_weights
from pe_research.encodings import parse_encoding
from pe_research.encodings.contextual import seqpe_encoder
from pe_research.encodings.contextual.path import householder_product
from pe_research.encodings.sequence.alibi import slopes

SIZE, HEADS, WIDTH = 7, 2, 16
DIMS = Dims(width=WIDTH, heads=HEADS, layers=2, causal=True, train_tokens=SIZE)
Q, K, V = np.random.default_rng(0).normal(size=(3, SIZE, HEADS, 8)).astype(np.float32)
X = np.random.default_rng(1).normal(size=(SIZE, WIDTH)).astype(np.float32)
PAST = np.tri(SIZE, dtype=bool)
APART = np.subtract.outer(np.arange(SIZE), np.arange(SIZE))
encode = jax.jit(seqpe_encoder.encode, static_argnums=(2, 3, 4))


def context(x=X, **fields):
    return Context.at(np.arange(SIZE), DIMS, layer=0, key=make_key(1), **fields).with_keys(x=x)


def random_params(spec):
    """The first layer's parameters, away from their initial values and without the prefix."""
    (method,), random = parse_encoding(spec).parts, np.random.default_rng(2)
    shapes = method.params_at(jax.eval_shape(lambda: method.init_all(make_key(0), DIMS)), 0)
    return {n: 0.3 * random.normal(size=a.shape).astype(np.float32) for n, a in shapes.items()}


def weights(spec, params=None, q=Q, **records):
    """The first layer's weights, with the initial parameters unless others are given."""
    (method,) = parse_encoding(spec).parts

    def run(q):
        own = params or method.params_at(method.init_all(make_key(0), DIMS), 0)
        ctx = context().with_keys(**records)
        ctx = ctx.with_keys(state=method.start_state(own, ctx))
        return attention_weights(method, own, q, K, V, ctx)[0]

    return np.asarray(jax.jit(run)(q))


def dot(q, k):
    return np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])


def softmax(logits):
    powers = np.where(PAST, np.exp(logits), 0)
    return powers / powers.sum(-1, keepdims=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_fox_with_constant_gates_is_alibi():
    first, last = 1 / slopes(HEADS)
    assert_close(weights(f"fox(content=False, time_constants=({first}, {last}))"), weights("alibi"))


def test_the_first_cable_is_fox_negated():
    params = random_params("fox")
    negated = {name.replace("forget", "step"): -a for name, a in params.items()}
    assert_close(weights("cable(variant='softplus')", negated), weights("fox", params))


@pytest.mark.parametrize("spec", ["fox", "cable", "stick_breaking", "tra"])
def test_a_hidden_key_is_not_counted(spec):
    (method,), params = parse_encoding(spec).parts, random_params(spec)
    kept = np.arange(SIZE) != 3

    @jax.jit
    def both():
        hiding = context().replace(_visible=PAST & kept)
        without = Context.at(np.arange(SIZE - 1), DIMS, layer=0).with_keys(x=X[kept])
        return (
            attend(method, params, Q, K, V, hiding).out[kept],
            attend(method, params, Q[kept], K[kept], V[kept], without).out,
        )

    assert_close(*both())


@pytest.mark.parametrize("spec", ["stick_breaking", "tra", "complex_pe(score='hybrid_norm')"])
def test_empty_rows_and_zero_vectors_have_finite_gradients(spec):
    (method,) = parse_encoding(spec).parts

    def total(params, q, x):
        ctx = context(x).replace(_visible=PAST & (np.arange(SIZE) > 1))
        return attend(method, params, q, q, V, ctx).out.sum()

    params = jax.tree.map(np.zeros_like, random_params(spec))
    results = jax.jit(jax.value_and_grad(total, (0, 1, 2)))(params, 0 * Q, 0 * X)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(results))


def test_stick_breaking_halves_at_zero_logits():
    assert_close(weights("stick_breaking", q=0 * Q)[0], np.where(APART > 0, 0.5**APART, 0))


def test_carope_starts_as_rope():
    options = "(base=100, layout='half')"
    assert_close(weights(f"carope{options}"), weights(f"rope{options}"))


def test_carope_follows_its_equation():
    params = random_params("carope")
    ratio = 1 / (1 + np.logaddexp(0, X @ params["rate"] + params["rate_bias"]))
    turns = np.exp(1j * np.cumsum(ratio[..., None] ** np.arange(4), axis=0))
    q, k = (a.view(np.complex64) * turns for a in (Q, K))
    assert_close(weights("carope", params), softmax(dot(q, k.conj()).real / np.sqrt(2)))


def test_tapa_follows_its_equation():
    phase = 2 * np.pi * np.abs(APART) ** 0.3 * dot(Q[..., 2:], K[..., 2:])
    expected = softmax(dot(Q[..., :2], K[..., :2]) * np.cos(phase))
    assert_close(weights("tapa(alpha=0.3, theta=0.25)"), expected)


@pytest.mark.parametrize("score", ["phase", "magnitude", "real", "hybrid", "hybrid_norm"])
def test_complex_pe_agrees_with_complex_arithmetic(score):
    params = random_params("complex_pe")
    angles = np.arange(SIZE)[:, None] * 1e4 ** (-np.arange(0, WIDTH, 2) / WIDTH)
    z = X + 0.5j * np.stack([np.sin(angles), np.cos(angles)], -1).reshape(X.shape)
    q, k = (
        (z @ (params[f"{n}_real"] + 1j * params[f"{n}_imaginary"])).reshape(Q.shape)
        for n in ("query", "key")
    )
    a = np.einsum("qhd,khd->hqk", q, k.conj())
    size, cosine = np.abs(a), np.cos(np.angle(a))
    expected = {
        "phase": cosine,
        "magnitude": size,
        "real": a.real,
        "hybrid": size + 0.2 * cosine,
        "hybrid_norm": size / (size * PAST).max(-1, keepdims=True) + 0.2 * cosine,
    }[score]
    actual = weights(f"complex_pe(score={score!r}, gamma=0.5)", params)
    assert_close(actual, softmax(expected / np.sqrt(8)))


def test_bipe_with_only_separators_is_rope():
    ids = np.full(SIZE, 3)
    assert_close(weights("bipe", ids=ids, tags={"separator": ids}), weights("rope(layout='half')"))
    assert parse_encoding("bipe").needs_tags == ("separator",)
    assert parse_encoding("bipe(separators=[3])").needs_tags == ()


def test_cope_gates_can_have_keys_of_their_own():
    params = random_params("cope(separate_keys=True, shared=True)")
    params["gate_key"] = np.eye(WIDTH, dtype=np.float32)
    separate = "cope(separate_keys=True, shared=True)"
    plain = weights("cope", {"table": params["table"]})
    assert_close(weights(separate, params, x=K.reshape(X.shape)), plain)
    assert not np.allclose(weights(separate, params), plain, atol=1e-3)


def test_cope_has_the_gradients_of_its_formula():
    (method,), table = parse_encoding("cope").parts, random_params("cope")["table"]

    def ours(q, table):
        return attention_weights(method, {"table": table}, q, K, V, context())[0]

    def plain(q, table):
        logits = jnp.einsum("qhd,khd->hqk", q, K) / 8**0.5
        place = (jax.nn.sigmoid(logits) * PAST) @ PAST
        shares = jnp.maximum(1 - abs(place[..., None] - np.arange(len(table))), 0)
        added = jnp.einsum("hqkn,nd,qhd->hqk", shares, table, q) / 8**0.5
        return jax.nn.softmax(logits + added, where=PAST)

    def gradients(attention):
        return jax.jit(jax.grad(lambda *a: (attention(*a) * APART).sum(), (0, 1)))(Q, table)

    jax.tree.map(assert_close, gradients(ours), gradients(plain))


@pytest.mark.parametrize("use", ["bias", "product", "sum"])
def test_seqpe_uses_its_embeddings_as_it_says(use):
    spec = f"seqpe(use={use!r}, depth=1, shared=False)"
    params = random_params(spec)
    e = encode(params, np.arange(SIZE)[:, None], 4, 1, HEADS)
    eq, ek = (np.reshape(e @ params[name], Q.shape) for name in ("query", "key"))
    expected = {
        "bias": dot(Q, K) + dot(eq, ek),
        "product": dot(Q * eq, K * ek),
        "sum": dot(Q + eq, K + ek),
    }[use]
    assert_close(weights(spec, params), softmax(expected))


def test_seqpe_shifts_a_training_batch_as_a_whole():
    spec = "seqpe(shift_rate=1, depth=1, digits=2, max_position=30)"
    (method,), params = parse_encoding(spec).parts, random_params(spec)
    table = np.asarray(encode(params, np.arange(101)[:, None], 2, 1, HEADS))
    assert np.isnan(table[100]).all()

    def state(key):
        return method.start_state(params, context(train=True).replace(key=key))

    states = np.asarray(jax.jit(lambda: jax.vmap(state)(jax.random.split(make_key(0), 200)))())
    shown = np.abs(states.reshape(200, SIZE, 1, WIDTH) - table[:100]).sum(-1).argmin(-1)
    assert (np.diff(shown) == 1).all() and (shown.min(), shown.max()) == (0, 29)


def test_seqpe_labels_the_nearest_of_valid_candidates():
    def draw(seed):
        return seqpe_encoder.draw_candidates(make_key(seed), 10, 2, 25, 4)

    pivot, others, nearest = map(np.asarray, jax.jit(jax.vmap(draw))(jnp.arange(500)))
    gaps = np.square(others - pivot[:, None]).sum(-1)
    assert (others.min(), others.max()) == (0, 24) and gaps.min() > 0
    np.testing.assert_array_equal(nearest, gaps.argmin(-1))
    assert 0.14 < (np.ptp(others, axis=1) <= 4).all(-1).mean() < 0.26


def test_seqpe_losses_for_equal_and_unequal_embeddings():
    spec = "seqpe(depth=1, pivots=2, candidates=5, distance_weight=2)"
    (method,), params = parse_encoding(spec).parts, random_params(spec)
    only_transfer = dataclasses.replace(method, distance_weight=0)
    losses = jax.jit(lambda p: [m.loss(p, context(train=True)) for m in (method, only_transfer)])
    assert_close(losses(params | {"out": 0 * params["out"]}), [2 * np.log(5), 0])
    both, transfer = losses(params)
    assert both > transfer > 0


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fox(time_constants=[2])", "first head's and the last"),
        ("carope(base=1)", "above 1"),
        ("anchor+carope", "mask hides"),
        ("anchor+bipe(separators=[1])", "mask hides"),
        ("tapa(theta=0.3)", "whole number"),
        ("tapa(theta=1)", "left for the phase"),
        ("tapa(alpha=9)", "float32"),
        ("complex_pe(alpha=1)", "no effect"),
        ("complex_pe+rope", "cannot share layer 0"),
        ("positional_attention+rope", "cannot share layer 0"),
        ("positional_attention(max_position=19)", "max_position=20"),
        ("cope(separate_keys=True)+rope", "separate_keys"),
        ("bipe", "separator"),
        ("bipe(separators=[])", "empty"),
        ("bipe(slope_multiplier=2)", "no effect"),
        ("bipe(between='alibi', base=2)", "no effect"),
        ("seqpe(digits=3)", "digits=4"),
        ("randomized(max_position=9000)+seqpe", "digits=5"),
        ("seqpe(max_position=13)", "14 or more"),
        ("seqpe(distance_weight=0, transfer_weight=0, pivots=2)", "no effect"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(UsageError, match=message):
        parse_encoding(spec).check(Setup(dims=DIMS, span=20, tags=("document",)))


def test_complex_pe_leaves_later_layers_to_others():
    parse_encoding("complex_pe+rope(layers=[1])").check(Setup(dims=DIMS, span=20))


def test_path_passes_through_hidden_tokens_for_one_query_as_for_many():
    random = np.random.default_rng(0)
    q, k, w = random.normal(size=(3, 70, 1, 4)).astype(np.float32)
    w /= np.linalg.norm(w, axis=-1, keepdims=True)
    beta = 2 * random.random((70, 1), np.float32)
    visible = np.tri(70, dtype=bool) & (random.random((70, 70)) < 0.7) | np.eye(70, dtype=bool)
    carried, expected = q[66, 0].astype(float), []
    for token in range(66, -1, -1):
        expected.insert(0, k[token, 0] @ carried)
        carried -= beta[token, 0] * (w[token, 0] @ carried) * w[token, 0]
    for rows in (slice(66, 67), slice(66, 70)):
        logits = jax.jit(householder_product)(q[rows], k, w, beta, visible[rows])
        np.testing.assert_allclose(logits[0, 0, :67], expected, atol=1e-5)
