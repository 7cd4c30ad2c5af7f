"""What each position scheme promises, over many seeded draws and every training length."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_research.core import Context, Dims, Example, Setup, UsageError, derive, make_key
from pe_research.encodings import parse_encoding
from pe_research.encodings.positions import cream, pose

LONGEST, DRAWS = 12, 600
DIMS = Dims(width=8, heads=2, causal=True, train_tokens=LONGEST)
SETUP = Setup(dims=DIMS, span=LONGEST, tags=("significance", "radix", "remaining"))
LENGTHS = range(3, LONGEST + 1)
# $12+34=640$, then padding with a tag that must be ignored.
TOKENS = np.array([11, 1, 2, 10, 3, 4, 12, 6, 4, 0, 11, 12, 12, 12, 12, 12])
SIGNIFICANCE = np.array([-1, 2, 1, 0, 2, 1, 0, 1, 2, 3, -1, 9, 9, 9, 9, 9])
RANDOM = ["coupled", "abacus", "pose", "cream(factor=2)", "segmented", "shifted", "random_float"]


def example_of(n, size=LONGEST, answer_start=2):
    index = np.arange(size)
    tags = {"significance": SIGNIFICANCE[:size], "radix": 0 * index + 10, "remaining": 7 - index}
    example = Example(TOKENS[:size], index[:, None], index < 0, answer_start, n, tags)
    return jax.tree.map(jnp.asarray, example)


def context(example, dims=DIMS, **fields):
    return Context.of(example, dims, **{"key": None, "example_key": None, **fields})


def shown(spec, example, layer=None, **fields):
    ctx = parse_encoding(spec).locate({}, context(example, **fields), layer)
    return ctx.keys.pos[:, 0]


@functools.cache
def all_draws(spec, size):
    def one(n, number):
        keys = {name: make_key(0, name, number) for name in ("key", "example_key")}
        return shown(spec, example_of(n, size), train=True, **keys)

    many = jax.vmap(jax.vmap(one, (None, 0)), (0, None))
    return np.asarray(jax.jit(many)(np.arange(LONGEST + 1), np.arange(DRAWS)))


def drawn(spec, n):
    """Training positions of n tokens, of shape (DRAWS, n)."""
    return all_draws(spec, LONGEST)[n, :, :n]


def gaps(positions):
    return np.sum(np.diff(positions) > 1, axis=-1)


@pytest.mark.parametrize("spec", RANDOM)
def test_draws_stay_in_the_promised_span_and_ignore_padding(spec):
    promise = parse_encoding(spec).parts[0].shows(SETUP)
    positions = all_draws(spec, LONGEST)[3:]
    assert positions.min() >= 0 and positions.max() < promise.span
    assert promise.whole_numbers == (positions % 1 == 0).all()
    np.testing.assert_array_equal(all_draws(spec, 16)[3:, :, :LONGEST], positions)


@pytest.mark.parametrize("spec", ["pose", "cream", "segmented", "shifted"])
@pytest.mark.parametrize("fields", [{}, {"train": True, "random_positions": False}])
def test_positions_are_plain_when_nothing_is_drawn(spec, fields):
    assert shown(spec, example_of(LONGEST), **fields).tolist() == list(range(LONGEST))


def test_coupled_starts_anywhere_that_fits_and_at_one_in_tests():
    positions = drawn("coupled(max_position=32)", 11)
    starts = positions[:, [3]]
    assert set(starts.flat) == set(range(1, 30)) and positions.max() == 32
    assert (positions == np.where(SIGNIFICANCE < 0, 0, SIGNIFICANCE + starts[:, :1])[:, :11]).all()
    at_one = [0, 3, 2, 1, 3, 2, 1, 2, 3, 4, 0, 0]
    assert shown("coupled", example_of(11)).tolist() == at_one
    too_long = shown("coupled(max_position=2)", example_of(11), train=True, example_key=make_key(0))
    assert too_long.tolist() == at_one


def test_abacus_counts_digits_at_the_input_only_and_never_looks_ahead():
    places = np.array([0, 1, 2, 0, 1, 2, 0, 1, 2, 3, 0, 0])
    example = example_of(LONGEST)
    assert (shown("abacus", example) == places).all()
    assert shown("abacus", example, layer=0).tolist() == list(range(LONGEST))
    changed = dataclasses.replace(example, tokens=example.tokens.at[8:].set(11))
    assert (shown("abacus", changed)[:8] == places[:8]).all()
    positions = drawn("abacus", LONGEST)
    offsets = positions[:, [1]] - 1
    assert set(offsets.flat) == set(range(21))
    assert (positions == np.where(places, places + offsets, 0)).all()


def test_pose_jumps_once_in_the_first_half_and_reaches_the_whole_window():
    for n in LENGTHS:
        positions = drawn("pose", n)
        assert (positions[:, 0] == 0).all() and (np.diff(positions) > 0).all()
        assert gaps(positions).max() == 1
        assert set(np.nonzero(np.diff(positions) > 1)[1] + 1) == set(range(1, (n + 1) // 2 + 1))
        assert set(positions[:, -1]) == set(range(n - 1, 4 * LONGEST))
    assert (drawn(f"pose(max_position={LONGEST})", LONGEST) == np.arange(LONGEST)).all()
    assert pose.text_end_range(8, 100) == (8, 40)


def test_cream_keeps_both_ends_of_the_window_at_every_length():
    for n in LENGTHS:
        positions = drawn("cream(factor=2)", n)
        assert (positions[:, 0] == 0).all() and (positions[:, -1] == 2 * n - 1).all()
        assert (np.diff(positions) > 0).all() and gaps(positions).max() == 2


def test_cream_tosses_a_coin_between_its_two_heads_when_both_fit():
    def one(number):
        ctx = Context.at(np.arange(18), DIMS, key=make_key(number), train=True)
        return parse_encoding("cream(factor=2)").locate({}, ctx, None).keys.pos[:, 0]

    steps = np.diff(jax.jit(jax.vmap(one))(np.arange(DRAWS))) > 1
    thirds, short = steps[:, [5, 11]].any(-1), steps[:, [7, 9]].any(-1)
    assert (thirds != short).all() and 0.43 < short.mean() < 0.57


def test_cream_takes_its_tail_from_the_end_of_the_document():
    assert cream.kept_tokens(6, 2, 9, 20).tolist() == [0, 1, 8, 9, 18, 19]
    assert cream.kept_tokens(6, 2, 20, 20).tolist() == [0, 1, 16, 17, 18, 19]


def test_segments_stay_whole_and_in_order_and_reach_both_ends_of_the_window():
    for n in LENGTHS:
        positions = drawn("segmented", n)
        assert (np.diff(positions) > 0).all() and gaps(positions).max() == min(n, 4) - 1
        assert positions.min() == 0
    positions = drawn("segmented", LONGEST)
    assert set(np.nonzero(np.diff(positions) > 1)[1]) == {2, 5, 8}
    assert positions.max() == 4 * LONGEST - 1


def test_shifted_keeps_distances():
    positions = drawn("shifted", 7)
    assert (np.diff(positions) == 1).all() and set(positions[:, 0]) == set(range(32))
    assert shown("shifted(test_offset=5)", example_of(3))[:3].tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("spec", "count"), [("random_float", LONGEST), ("random_float(fill_range=True)", 5)]
)
def test_random_floats_are_order_statistics(spec, count):
    positions = drawn(spec, 5)
    assert (np.diff(positions) >= 0).all()
    np.testing.assert_allclose(positions.mean(0), 100 * np.arange(1, 6) / (count + 1), atol=2.5)


def test_random_float_is_tested_on_a_grid_that_narrows_past_the_training_length():
    for n, step in [(5, 100 / LONGEST), (16, 100 / 16)]:
        positions = shown("random_float", example_of(n, 16))[:n]
        np.testing.assert_allclose(positions, step * (np.arange(n) + 0.5), rtol=1e-6)


@pytest.mark.parametrize(
    ("spec", "shared"),
    [("abacus", True), ("random_float", True), ("random_float(per_example=True)", False)]
    + [(spec, False) for spec in ("coupled", "pose", "cream", "segmented", "shifted")],
)
def test_a_draw_serves_the_batch_or_one_example_and_every_layer(spec, shared):
    def one(number):
        keys = {"key": make_key(0), "example_key": make_key(1, number), "train": True}
        return [shown(spec, example_of(11), layer, **keys) for layer in (None, 1)]

    at_input, in_layer = map(np.asarray, jax.jit(jax.vmap(one))(np.arange(8)))
    assert (at_input == at_input[0]).all() == shared
    assert spec == "abacus" or (at_input == in_layer).all()


def test_countdown_ends_on_one_code_and_can_spare_the_prompt():
    def added(spec):
        ctx = context(example_of(LONGEST, answer_start=4))
        return np.asarray(parse_encoding(spec).embed({}, jnp.zeros((LONGEST, 8)), ctx))

    code = added("countdown")
    assert (code[7:] == [0, 1] * 4).all()
    np.testing.assert_allclose(code[:8, 0], np.sin(np.arange(7, -1, -1)), atol=1e-6)
    assert (added("countdown(scale=2)") == 2 * added("countdown")).all()
    partial = added("countdown(answer_only=True)")
    assert not partial[:3].any() and (partial[3:] == code[3:]).all()


def test_reversed_counts_the_prompt_down_and_the_rest_up():
    example = example_of(7, answer_start=4)
    assert shown("reversed", example)[:7].tolist() == [2, 1, 0, 0, 1, 2, 3]
    encoder = dataclasses.replace(DIMS, causal=False)
    assert shown("reversed", example, dims=encoder)[:7].tolist() == [3, 2, 1, 0, 0, 1, 2]


def test_grouped_has_two_counters_and_reads_one_more_source_token_at_each_step():
    example = example_of(9, size=9, answer_start=5)
    assert shown("grouped", example).tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 4]
    assert shown("grouped(target_start=4)", example).tolist() == list(range(9))
    ctx, causal = context(example, located=True), np.tri(9, dtype=bool)
    assert (parse_encoding("grouped").mask({}, ctx.visible, ctx) == causal).all()
    causal[4, 2:4] = causal[5, 3] = False
    assert (parse_encoding("grouped(wait=2)").mask({}, ctx.visible, ctx) == causal).all()


def test_sigma_gpt_uses_one_table_for_both_halves():
    encoding = parse_encoding("sigma_gpt(table_size=12)")
    params, order = encoding.init(make_key(0), DIMS), np.array([0, 3, 1, 2])
    added = encoding.embed(params, jnp.zeros((4, 8)), Context.at(order, DIMS))
    np.testing.assert_array_equal(added[:, :4], params["sigma_gpt.table"][order])
    np.testing.assert_array_equal(added[:-1, 4:], added[1:, :4])


def test_sigma_gpt_shuffles_more_examples_as_its_curriculum_goes_on():
    def is_shuffled(step, number):
        example = example_of(LONGEST)
        ctx = context(example, example_key=derive(make_key(0), number), step=step)
        result = parse_encoding("sigma_gpt(curriculum_steps=100)").example(example, ctx)
        return (result.coords != example.coords).any()

    many = jax.jit(jax.vmap(jax.vmap(is_shuffled, (None, 0)), (0, None)))
    never, some, always = np.mean(np.asarray(many(np.array([0, 30, 100]), np.arange(DRAWS))), -1)
    assert never == 0 and 0.24 < some < 0.36 and always == 1


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("shifted+rope+alibi", "no effect on"),
        ("segmented(segments=1)+rope", "no effect on rope"),
        ("segmented(segments=13)+rope", "cannot cut"),
        ("shifted+learned(max_position=42)", "shown 43"),
        ("coupled(max_position=32)+learned(max_position=32)", "shown 33"),
        ("abacus+rope", "only for the input"),
        ("pose(max_position=11)", "cannot fit 12"),
        ("cream(factor=1)", "move no position"),
        ("random_float+learned", "whole numbers"),
        ("grouped(layers=[0])", "whole model"),
        ("sigma_gpt(table_size=11)", "shown 12"),
        ("sigma_gpt(table_size=12, base=10)", "no effect with a table"),
        *(
            (f"randomized+{name}+learned", "before any other scheme")
            for name in [
                "coupled",
                "abacus",
                "pose",
                "cream",
                "segmented",
                "random_float",
                "reversed",
                "grouped",
            ]
        ),
    ],
)
def test_uses_that_cannot_work_are_refused(spec, reason):
    with pytest.raises(UsageError, match=reason):
        parse_encoding(spec).check(SETUP)


@pytest.mark.parametrize(
    "spec", ["coupled", "abacus+learned+rope", "shifted+learned+rope", "pose+shifted+learned"]
)
def test_sound_compositions_are_accepted(spec):
    parse_encoding(spec).check(SETUP)
