"""What each method must do beyond its reference values, and how methods compose."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_research.core import Context, Dims, Example, Setup, UsageError, attend, make_key
from pe_research.core.attention import attention_weights
from pe_research.encodings import parse_encoding
from pe_research.encodings.contextual.path import Path, householder_product
from pe_research.encodings.positions.randomized import Randomized, sorted_subset
from pe_research.encodings.sequence.alibi import Alibi
from pe_research.encodings.sequence.learned import look_up
from pe_research.encodings.sequence.rope import Rope
from pe_research.encodings.sequence.sinusoidal import sinusoid

DIMS = Dims(width=16, heads=2, layers=2)
RNG = np.random.default_rng


def shown(spec, size, layer=0, seed=0, **fields):
    """The positions and distances that a layer is shown."""
    encoding = parse_encoding(spec)
    ctx = encoding.locate(
        {}, Context.at(np.arange(size), DIMS, key=make_key(seed), **fields), layer
    )
    return np.array(ctx.keys.pos[:, 0]), np.array(encoding.pairwise({}, ctx.distance, ctx)[..., 0])


def test_random_positions_rise_strictly_and_have_the_right_means():
    n, below, draws = 6, 40, 20_000
    keys = jax.random.split(make_key(0), draws)
    subsets = np.array(jax.jit(jax.vmap(lambda key: sorted_subset(key, n, below, n)))(keys))
    assert (np.diff(subsets) > 0).all()
    assert (subsets.min(), subsets.max()) == (0, below - 1)
    expected = (np.arange(n) + 1) * (below + 1) / (n + 1) - 1
    assert (abs(subsets.mean(0) - expected) < 4 * subsets.std(0) / draws**0.5).all()


def test_padding_does_not_count_towards_the_draw():
    tight, padded, past_the_range = (sorted_subset(make_key(0), 5, 12, n) for n in (5, 9, 20))
    np.testing.assert_array_equal(padded[:5], tight)
    np.testing.assert_array_equal(past_the_range[:5], tight)


def test_unsorted_positions_are_the_same_draw_in_any_order_alike():
    orders = set()
    for seed in range(40):
        unsorted, _ = shown("randomized(sort=False)+rope", 3, seed=seed)
        np.testing.assert_array_equal(np.sort(unsorted), shown("randomized+rope", 3, seed=seed)[0])
        orders.add(tuple(np.argsort(unsorted)))
    assert len(orders) == 6


def test_a_full_range_leaves_nothing_to_draw():
    pos, distance = shown("randomized(max_position=9, distances=True)+alibi", 9)
    np.testing.assert_array_equal(pos, np.arange(9))
    np.testing.assert_array_equal(distance, pos[:, None] - pos)


@pytest.mark.parametrize("option", ["per_layer", "per_example"])
@pytest.mark.parametrize("on", [False, True])
def test_a_draw_is_shared_unless_an_option_says_otherwise(option, on):
    spec = f"randomized({option}={on})+rope"
    other = {"layer": 1} if option == "per_layer" else {"example_key": make_key(7)}
    assert (shown(spec, 8)[0] != shown(spec, 8, **other)[0]).any() == on


def test_test_time_positions_follow_the_key_and_can_be_turned_off():
    spec = "randomized(max_position=64, distances=True)+alibi"
    first, again, other = (shown(spec, 8, seed=seed)[0] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert (np.diff(other) > 0).all() and other.max() < 64
    pos, distance = shown(spec, 8, random_positions=False)
    np.testing.assert_array_equal(pos, np.arange(8))
    np.testing.assert_array_equal(distance, pos[:, None] - pos)


def test_misuse_in_another_model_is_loud():
    encoding, qkv = parse_encoding("randomized(max_position=6)+rope"), jnp.ones((3, 5, 2, 8))
    with pytest.raises(TypeError, match="locate"):
        attend(encoding, {}, *qkv, Context.at(np.arange(5), DIMS, key=make_key(0)))
    with pytest.raises(TypeError, match="pass a key"):
        encoding.locate({}, Context.at(np.arange(5), DIMS), 0)
    for coords in (np.arange(7), np.arange(7, 12)):
        ctx = encoding.locate({}, Context.at(coords, DIMS, key=make_key(0)), 0)
        assert np.isnan(ctx.keys.pos).all()


def test_drawn_distances_are_constant_along_diagonals():
    _, distance = shown("randomized(distances=True)+alibi", 7)
    np.testing.assert_array_equal(distance[1:, 1:], distance[:-1, :-1])
    np.testing.assert_array_equal(distance, -distance.T)
    assert (np.diff(distance[:, 0]) > 0).all() and 6 < distance.max() < 2048


def test_the_clamping_defect_shows_what_the_released_code_does():
    _, sound = shown("randomized(distances=True)+alibi", 5)
    _, clamped = shown("randomized(distances=True, clamp_right=True)+alibi", 5)
    key_minus_query = np.where(np.tri(5, k=-1), 2048 - sound, 2047)
    np.testing.assert_array_equal(-clamped, key_minus_query)


@pytest.mark.parametrize(("clamp", "distinct"), [(False, 9), (True, 5)])
def test_keys_to_the_right_have_distances_unless_the_defect_is_asked_for(clamp, distinct):
    encoding = parse_encoding(f"randomized(distances=True, clamp_right={clamp})+transformer_xl")
    params = encoding.init_layer(make_key(0), DIMS)
    zeros = jnp.zeros((5, 2, 8))
    ctx = encoding.locate(params, Context.at(np.arange(5), DIMS, key=make_key(0)), 0)
    *_, ctx = attention_weights(encoding, params, zeros, zeros, zeros, ctx)
    for head in np.array(encoding.bias(params, zeros, zeros, ctx)):
        assert 1 + (np.diff(np.sort(head, None)) > 1e-7).sum() == distinct


@pytest.mark.parametrize(
    ("half_step", "last_row"), [(False, [-1, -0.5, 0]), (True, [-0.75, -0.25, 0])]
)
def test_alibi_is_symmetric_unless_asked_otherwise(half_step, last_row):
    ctx = Context.at(np.arange(3), Dims(width=8, heads=8))
    bias = Alibi(half_step=half_step).bias({}, None, None, ctx)[0]
    assert bias[0].tolist() == [0, -0.5, -1]
    assert bias[2].tolist() == last_row


def test_rope_turns_by_offset_while_logits_stay():
    q, k = RNG(0).normal(size=(2, 4, 1, 8)).astype(np.float32)
    (q0, k0), (q7, k7) = ([Rope().rotate(a, jnp.arange(4) + n) for a in (q, k)] for n in (0, 7))
    assert abs(q0 - q7).max() > 0.1
    np.testing.assert_allclose(q0[:, 0] @ k0[:, 0].T, q7[:, 0] @ k7[:, 0].T, atol=1e-5)


def test_angles_stay_exact_in_bfloat16():
    pos = jnp.arange(2048)
    unit = jnp.tile(jnp.array([1, 0], jnp.bfloat16), (2048, 1, 16))
    turned = Rope().rotate(unit, pos)[:, 0]
    assert turned.dtype == jnp.bfloat16
    angles = np.arange(2048)[:, None] * 10_000.0 ** (-np.arange(16) / 16)
    exact = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(2048, 32)
    np.testing.assert_allclose(np.asarray(turned, float), exact, atol=1e-2)
    assert (turned[256] != turned[257]).any()
    np.testing.assert_allclose(sinusoid(pos, 32)[:, :16], exact[:, 1::2], atol=1e-3)


def test_a_position_outside_a_learned_table_is_nan_and_not_clamped():
    rows = look_up(jnp.ones((4, 1)), jnp.array([-1.0, 0.0, 3.0, 4.0]))
    np.testing.assert_array_equal(rows[:, 0], [np.nan, 1, 1, np.nan])


def test_path_equals_the_product_of_its_matrices_across_chunks_and_documents():
    size, rng = 150, RNG(0)
    q, k, w = rng.normal(size=(3, size, 1, 4))
    w /= np.linalg.norm(w, axis=-1, keepdims=True)
    beta = rng.uniform(0, 2, (size, 1))
    document = (np.arange(size) + 99) // 100
    visible = np.tri(size, dtype=bool) & ((document == document[:, None]) | (document == 0))
    logits = np.array(jax.jit(householder_product)(q, k, w, beta, visible)[0])
    for i in range(size):
        carried = q[i, 0]
        for j in range(i, -1, -1):  # Hidden tokens apply their maps too.
            assert not visible[i, j] or logits[i, j] == pytest.approx(k[j, 0] @ carried, abs=1e-5)
            carried = carried - beta[j, 0] * (w[j, 0] @ carried) * w[j, 0]


def test_path_makes_unit_directions_from_the_last_three_tokens():
    params = Path().init_layer(make_key(0), DIMS)
    x = RNG(0).normal(size=(9, 16)).astype(np.float32)
    ctx = Context.at(np.arange(9), DIMS)
    w, beta, _ = Path().transitions(params, ctx.with_keys(x=x))
    moved, *_ = Path().transitions(params, ctx.with_keys(x=x + (np.arange(9) == 4)[:, None]))
    assert np.flatnonzero((w != moved).any((1, 2))).tolist() == [4, 5, 6]
    np.testing.assert_allclose(np.linalg.norm(w, axis=-1), 1, atol=1e-3)
    assert 0 < beta.min() < 1 < beta.max() < 2


def test_self_extend_is_rope_when_groups_hold_one_token():
    q, k, v = RNG(0).normal(size=(3, 12, 2, 8)).astype(np.float32)
    ctx = Context.at(np.arange(12), Dims(width=16, heads=2, causal=True))
    plain, ungrouped, grouped = (
        attend(parse_encoding(f"rope(base=50){extension}"), {}, q, k, v, ctx).out
        for extension in ("", "+self_extend(group=1, window=3)", "+self_extend(window=3)")
    )
    np.testing.assert_allclose(ungrouped, plain, atol=1e-5)
    assert abs(grouped - plain).max() > 0.01


def test_sigma_gpt_shuffles_the_answer_with_its_places_and_nothing_else():
    index = jnp.arange(20)
    example = Example(100 + index, index[:, None], index % 2 == 0, 4, 16)
    shuffled = parse_encoding("sigma_gpt").example(
        example, Context.at(index, DIMS, key=make_key(0))
    )
    order = shuffled.coords[:, 0].tolist()
    assert order[:4] + sorted(order[4:16]) + order[16:] == list(range(20)) != order
    given = dataclasses.replace(example, given=(index == 9) | (index == 12))
    ctx = Context.at(index, DIMS, key=make_key(0))
    assert parse_encoding("sigma_gpt").example(given, ctx).coords[:6, 0].tolist() == [
        0,
        1,
        2,
        3,
        9,
        12,
    ]
    assert (shuffled.tokens - 100).tolist() == order
    assert shuffled.scored.tolist() == [place % 2 == 0 for place in order]


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        (" rope( base = 1e4 ) + randomized", "randomized+rope"),
        ("rope(layout='half', base=500)", "rope(base=500.0, layout='half')"),
        ("none+alibi", "alibi"),
        ("none", "none"),
        ("rope+alibi", "alibi+rope"),
        ("tape+rope+alibi", "alibi+tape+rope"),
        ("self_extend", "rope+self_extend"),
    ],
)
def test_specs_have_one_canonical_form(written, canonical):
    assert parse_encoding(written).spec == canonical
    assert parse_encoding(canonical) == parse_encoding(written)


def test_a_sum_of_objects_is_the_encoding_of_its_spec():
    assert Rope() + (Alibi() + Randomized(64)) == parse_encoding(
        "randomized(max_position=64)+rope+alibi"
    )


def test_a_scheme_changes_no_parameter_of_the_method_it_serves():
    plain, composed = (
        parse_encoding(spec).init_all(make_key(0), DIMS)
        for spec in ("transformer_xl", "randomized+transformer_xl")
    )
    jax.tree.map(np.testing.assert_array_equal, plain, composed)
    assert (plain["layer0"]["transformer_xl.u"] != plain["layer1"]["transformer_xl.u"]).all()


def test_a_table_is_checked_against_the_scheme_and_not_the_length():
    parse_encoding("randomized(max_position=64)+learned(max_position=64)").check(
        Setup(dims=DIMS, span=64)
    )
    with pytest.raises(UsageError, match=r"learned\(max_position=65\)"):
        parse_encoding("learned(max_position=64)+randomized(max_position=65)").check(
            Setup(dims=DIMS, span=8)
        )
