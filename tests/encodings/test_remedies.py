"""The remedies for position bias, on untrained models and on planted attention."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspected import model_of
from tiny import recipe_of

from pe_research.core import Context, Dims, UsageError, make_key
from pe_research.core.attention import attention_weights
from pe_research.encodings import parse_encoding
from pe_research.encodings.remedies.hidden_scale import positional_channels

A, B, C, D = [1, 2, 8], [3, 4, 8], [5, 6, 8], [7, 0, 8]
BASE = model_of("rope", task="key_value(names=8)", model__layers=2, eval__lengths=[4])


def extended(spec, **params):
    recipe = dataclasses.replace(BASE._recipe, encoding=parse_encoding(f"rope+{spec}"))
    weights = BASE.weights | {"encoding": BASE.weights["encoding"] | {"shared": params}}
    return dataclasses.replace(BASE, _recipe=recipe, weights=weights)


def logits(model, *items):
    return model.apply([token for item in items for token in item] + [3])


def context(*items):
    example = BASE._recipe.example_of([t for item in items for t in item] + [3], (), 1)[0]
    dims = Dims(width=16, heads=2, layers=2, causal=True)
    return Context.of(example, dims, key=make_key(0), example_key=make_key(1), layer=1)


def same(one, other):
    return np.allclose(one, other, rtol=0, atol=1e-5)


def test_the_task_tags_its_pairs():
    tags = context(A, B, C).keys.tags
    assert tags["item"].tolist() == [0] * 3 + [1] * 3 + [2] * 3 + [-1] * 3
    assert tags["relevance"].tolist() == [0] * 3 + [1] * 3 + [0] * 6


def test_pine_is_blind_to_order_and_plain_with_one_item():
    pine = extended("pine")
    assert not same(logits(BASE, A, B, C, D), logits(BASE, C, A, D, B))
    assert same(logits(pine, A, B, C, D), logits(pine, C, A, D, B))
    assert same(logits(pine, B), logits(BASE, B))


def test_pine_is_rope_in_the_order_of_importance():
    ctx, random = context(A, B, C), np.random.default_rng(0)
    x, kernels = random.normal(size=(12, 16)), random.normal(0, 0.3, (2, 16, 16))
    ctx = ctx.with_keys(x=jnp.asarray(x)).replace(kernels=jnp.asarray(kernels))
    q, k = np.asarray(ctx.project(ctx.keys.x))
    pine = parse_encoding("pine")
    found = pine.dot({}, q, k, ctx)
    for head, row in np.ndindex(2, 11):
        own = row // 3 if row < 9 else None
        others = [n for n in range(3) if n != own]
        rows = [row] if own is None else range(3 * own, 3 * own + 3)
        weights = np.exp(q[rows, head] @ k[:9, head].T / 8**0.5).reshape(-1, 3, 3)[:, others]
        shares = (weights.sum(2) / weights.sum((1, 2))[:, None]).sum(0)
        order = [others[n] for n in np.argsort(shares)] + [own] * (own is not None)
        pos = jnp.array([3 * order.index(t // 3) + t % 3 for t in range(9)] + [9, 10, 11])
        turned_q, turned_k = (pine.parts[0].rotate(a, pos)[:, head] for a in (q, k))
        np.testing.assert_allclose(found[head, row], turned_k @ turned_q[row] / 8**0.5, atol=1e-5)


def test_structured_prompting_counts_copies_of_a_group_once():
    grouped = extended("structured_prompting(items=2)")
    assert same(logits(grouped, A, B), logits(BASE, A, B))
    assert same(logits(grouped, A, B, A, B), logits(BASE, A, B))
    assert same(logits(grouped, A, B, C, D), logits(grouped, C, D, A, B))
    assert not same(logits(grouped, A, B, C, D), logits(BASE, A, B, C, D))
    assert same(logits(extended("structured_prompting"), A, B, C, D), logits(BASE, A, B, C, D))


@pytest.mark.parametrize("sigma", [0, 0.5, 1])
def test_sofa_weighs_later_items_by_sigma_in_even_layers(sigma):
    ctx, zeros = context(A, B), jnp.zeros((9, 2, 8))
    soft = np.tri(9)
    soft[:6, :6] = np.maximum(soft[:6, :6], sigma)
    for layer, mask in enumerate([soft, np.tri(9)]):
        arguments = {}, zeros, zeros, zeros, ctx.replace(layer=layer)
        weights = attention_weights(parse_encoding(f"sofa(sigma={sigma})"), *arguments)[0]
        assert same(weights, mask / mask.sum(1, keepdims=True))


def test_sofa_at_0_opens_no_key():
    ctx, causal = context(A, B).replace(layer=0), np.tri(9, dtype=bool)
    assert (parse_encoding("sofa(sigma=0)").mask({}, causal, ctx) == causal).all()


def test_opening_later_keys_leaves_path_s_earlier_logits():
    ctx, path = context(A, B).replace(layer=0), parse_encoding("path").parts[0]
    q, k, x = jax.random.normal(make_key(0), (3, 9, 2, 8))
    ctx, own = ctx.with_keys(x=x.reshape(9, 16)), path.init_layer(make_key(1), ctx.dims)
    params = {f"path.{name}": array for name, array in own.items()}
    closed, opened = (
        attention_weights(parse_encoding(spec), params, q, k, k, ctx)[0] * np.tri(9)
        for spec in ("path", "path+sofa(sigma=1)")
    )
    assert not same(closed, opened) and same(closed, opened / opened.sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("encoding", "task", "words"),
    [
        ("rope+attnrank", "key_value", "could give the answer away"),
        ("rope+found_in_the_middle", "key_value", "could give the answer away"),
        ("rope+sofa(sigma=1, layers=[1])", "key_value", "nothing reads"),
        ("rope+pos2distill", "key_value(hops=2)", "needs the tag 'relevance'"),
    ],
)
def test_refusals(encoding, task, words):
    with pytest.raises(UsageError, match=words):
        recipe_of(encoding=encoding, task=task, model__kind="decoder", model__layers=2)


def test_hidden_scale_changes_only_the_rows_that_answer():
    prompt, ones = [*A, *B, 3], np.ones(16, np.float32)
    plain = BASE.activations(prompt)["stream"]
    unit, scaled = (
        extended("hidden_scale", **{"hidden_scale.scale": scale}).activations(prompt)["stream"]
        for scale in (ones, ones - 2 * np.eye(16, dtype="f")[5])
    )
    assert same(unit, plain) and same(scaled[:, :7], plain[:, :7])
    assert not same(scaled[:, 7], plain[:, 7])


def test_hidden_scale_finds_a_planted_ramp():
    means = np.random.default_rng(0).normal(0, 0.1, (4, 40, 16))
    means[1:3, :, 11] = np.linspace(0, 1, 40)
    means[0, :, 3] = np.linspace(0, 1, 40)  # In too few layers.
    assert positional_channels(means)[0] == 11


def planted(by_place, by_key):
    """Attention that is the sum of what an item's place draws and what its key does."""

    def attention(ctx):
        weights = jnp.array(by_place) + jnp.array(by_key)[ctx.keys.ids[:9:3]]
        return jnp.pad(jnp.repeat(weights, 3), (0, 3))[None].repeat(2, 0)

    return attention


def test_calibration_cancels_the_bias_of_places():
    by_key = np.array([0, 0.01, 0, 0.03, 0, 0.02])
    encoding, attention = (
        parse_encoding("found_in_the_middle(temperature=0.01)"),
        planted([0.1, 0.01, 0.05], by_key),
    )
    ctx = encoding.parts[0].reread(context(A, B, C), attention)
    before = attention(ctx)[0].at[9:11].set(0.17)
    scores = jnp.broadcast_to(jnp.log(before + 1e-9), (2, 12, 12))
    after = np.exp(encoding.logits({}, scores, None, ctx))[0]
    shares = np.exp([1, 3, 2]) / np.exp([1, 3, 2]).sum()
    assert same(after[10, :9], np.repeat(shares, 3) * before[:9].sum() / 3)
    assert same(after[10, 9:], before[9:]) and same(after[:10], before)


def test_attnrank_puts_the_fact_where_the_model_looks():
    attention = planted([0.05, 0.01, 0.1], [0, 0.2, 0, 0, 0, 0])
    ctx = parse_encoding("attnrank").parts[0].reread(context(A, B, C), attention)
    assert ctx.keys.ids[:10].tolist() == [*A, *C, *B, 3]


def test_a_model_answers_from_the_reordered_prompt():
    found = logits(extended("attnrank"), A, B)
    assert sum(same(found, logits(BASE, *order)) for order in [(A, B), (B, A)]) == 1
    assert same(found, logits(extended("attnrank"), B, A))


def test_scoring_by_slot_rereads_too():
    ranked = extended("attnrank")
    for order in (A, B), (B, A):
        example = BASE._recipe.example_of([*order[0], *order[1], 3], (), 1)[0]
        model = ranked._model
        ctx = Context.of(example, model.dims, key=make_key(0), example_key=make_key(1))
        row = model.logits_by_slot(ranked.weights, example, ctx, 1)(0)
        assert same(row, logits(ranked, *order)[0])


def test_pos2distill_pulls_other_places_to_the_best_and_not_back():
    method, ctx = parse_encoding("pos2distill(places=16)").parts[0], context(A, B, C)

    def loss(by_place):
        def answer(changed):
            place = jnp.argmax(changed.keys.ids[:9:3] == 3)
            return 1.0 + place, jax.nn.log_softmax(by_place[place])[None]

        return method.training_loss(ctx, answer)

    assert same(loss(jnp.ones((3, 2))), 1)
    value, grads = jax.value_and_grad(loss)(jnp.array([[2.0, 0], [0, 0], [0, 2]]))
    assert value > 1 and same(grads[0], 0) and grads[2, 0] < grads[1, 0] < 0
