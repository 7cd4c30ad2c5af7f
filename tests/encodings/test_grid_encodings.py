"""Identities and refusals of the encodings for grids, which reference values do not cover."""

import dataclasses
import functools
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_research.core import Context, Dims, Setup, UsageError, attend
from pe_research.core.attention import attention_weights
from pe_research.encodings import parse_encoding
from pe_research.encodings.sequence.alibi import linear_bias, slopes
from pe_research.encodings.vision.irpe import piecewise
from pe_research.encodings.vision.resizing import Resize, resized
from pe_research.encodings.vision.rope_mixed import tilted_frequencies
from pe_research.encodings.vision.swin import entry_of
from pe_research.sweep import check

POOLED = Dims(width=16, heads=2, axes=2, train_grid=(2, 3))
CLASSED = dataclasses.replace(POOLED, class_token=True, layers=2)
Q, K, V = np.random.default_rng(0).normal(size=(3, 40, 2, 8)).astype(np.float32)
_WEIGHTS = np.exp(np.einsum("qhd,khd->qhk", Q[:6], K[:6]) / np.sqrt(8))
PLAIN = np.einsum("qhk,khd->qhd", _WEIGHTS / _WEIGHTS.sum(-1, keepdims=True), V[:6])
ADDED = ["learned_2d", "sincos_2d", "sincos_2d(resize='bilinear')", "grouped_sincos"]
RELATIVE = ["rope_axial", "rope_mixed", "rope_normalized", "gta", "alibi_2d", "swin", "irpe"]


def compiled(function):
    """Runs it as one program, which is several times quicker than operation by operation."""
    return lambda *a, **k: jax.device_get(jax.jit(functools.partial(function, *a, **k))())


def start(spec, grid=(2, 3), dims=POOLED, shown=lambda pos: pos, **given):
    """A single method, random parameters with `given` in place, and a context."""
    (encoding,) = parse_encoding(spec).parts
    encoding.check(Setup(dims=dims, span=max(grid), grid=grid))
    tree = jax.eval_shape(lambda: encoding.init_all(jax.random.key(0), dims))
    normal = np.random.default_rng(1).standard_normal
    params = {n: jnp.asarray(normal(a.shape)) for n, a in encoding.params_at(tree, 0).items()}
    ctx = Context.on_grid(grid, dims, layer=0)
    return encoding, params | given, ctx.with_keys(pos=shown(ctx.keys.pos))


@compiled
def added(*how, **given):
    encoding, params, ctx = start(*how, **given)
    return encoding.embed(params, jnp.zeros((len(ctx.keys.pos), ctx.dims.width)), ctx)


@compiled
def turned(*how, **given):
    """The same key at every patch."""
    encoding, params, ctx = start(*how, **given)
    same = np.repeat(K[:1], len(ctx.keys.pos), axis=0)
    return ctx.to_grid(encoding.qkv(params, same, same, same, ctx)[1])


@compiled
def bias(*how, **given):
    encoding, params, ctx = start(*how, **given)
    return encoding.bias(params, None, None, ctx)


@compiled
def logits(*how, **given):
    """Of the same query and key at every patch."""
    encoding, params, ctx = start(*how, **given)
    q, k = (np.repeat(a[:1], len(ctx.keys.pos), axis=0) for a in (Q, K))
    q, k, _ = encoding.qkv(params, q, k, k, ctx)
    return encoding.dot(params, q, k, ctx) + encoding.bias(params, q, k, ctx)


@compiled
def attended(*how, **given):
    encoding, params, ctx = start(*how, **given)
    arguments = encoding, params, *(a[: len(ctx.keys.pos)] for a in (Q, K, V)), ctx
    return attention_weights(*arguments)[0], attend(*arguments).out


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


def assert_differs(one, other):
    assert abs(one - other).max() > 1e-2


@pytest.mark.parametrize("spec", RELATIVE)
def test_on_two_rows_of_three_patch_3_is_below_patch_0(spec):
    scores = logits(spec)
    assert_close(scores[:, 0, 1], scores[:, 3, 4])
    assert_close(scores[:, 0, 3], scores[:, 2, 5])
    assert_differs(scores[:, 0, 1], scores[:, 2, 3])
    if spec != "alibi_2d":
        assert_differs(scores[:, 0, 1], scores[:, 0, 3])
        assert_differs(scores[:, 0, 1], scores[:, 1, 0])


@pytest.mark.parametrize("spec", ["rope_mixed", "gta", "irpe(on='qkv')"])
def test_a_shift_changes_nothing(spec):
    assert_close(attended(spec, shown=lambda pos: pos + np.array([3, 1]))[1], attended(spec)[1])


@pytest.mark.parametrize("spec", ADDED)
def test_what_is_added_follows_the_positions_shown_and_spares_the_class_token(spec):
    mirrored = added(spec, (3, 2), CLASSED, shown=lambda pos: np.array([2, 1]) - pos)
    assert not mirrored[0].any()
    assert_close(mirrored[:0:-1], added(spec, (3, 2)))


@pytest.mark.parametrize("how", typing.get_args(Resize))
def test_resizing_keeps_a_table_of_the_same_size_and_a_constant_and_commutes_with_transposing(how):
    table, spec = np.concatenate([Q[:6, 0], np.ones((6, 8))], -1), f"learned_2d(resize={how!r})"
    assert_close(added(spec, table=table.reshape(2, 3, 16)), table)
    # As many patches as before, which code that counts them would leave unresized.
    tall = added(spec, (6, 1), table=table.reshape(2, 3, 16))
    assert_close(tall[:, 8:], 1)
    assert_close(compiled(resized)(table.reshape(2, 3, 16).swapaxes(0, 1), (1, 6), how)[0], tall)
    assert_differs(tall, table)


def test_antialiased_bicubic_is_the_cubic_of_jax():
    table = Q.reshape(5, 8, 16)
    ours = compiled(resized)(table, (9, 3), "bicubic_antialias")
    assert_close(ours, jax.image.resize(table, (9, 3, 16), "cubic"))


def test_sincos_2d_products_depend_on_the_offset_alone_and_a_larger_grid_continues():
    table, cells = added("sincos_2d", (4, 5)), np.indices((4, 5)).reshape(2, -1).T
    angles = (cells[:, None] - cells)[..., None] * 10_000 ** (-np.arange(4) / 4)
    assert_close(table @ table.T, np.cos(angles).sum((-1, -2)))
    small = added("sincos_2d").reshape(2, 3, 16)
    assert_close(table.reshape(4, 5, 16)[:2, :3], small)
    stretched = added("sincos_2d(resize='bicubic')", (4, 5))
    assert_close(stretched, added("learned_2d", (4, 5), table=small))


def test_grouped_sincos_gives_each_further_axis_its_own_channels():
    dims = dataclasses.replace(POOLED, width=24, axes=4)
    table = added("grouped_sincos", (2, 3, 2, 3), dims).reshape(2, 3, 6, 24)
    assert_close((table**2).sum(-1), 12)
    assert_close(table[..., :16], np.broadcast_to(added("sincos_2d"), (2, 3, 6, 16)))
    for axis, channels in enumerate([range(16, 20), range(20, 24)]):
        assert list(np.flatnonzero(np.ptp(table, axis).max((0, 1)))) == list(channels)


def test_grouped_sincos_on_rows_and_columns_alone_is_sincos_2d_beside_a_constant():
    table = added("grouped_sincos", dims=dataclasses.replace(POOLED, width=24))
    assert_close(table, np.hstack([added("sincos_2d"), np.tile(np.repeat([0, 1], 4), (6, 1))]))


@pytest.mark.parametrize("spec", RELATIVE[:4])
def test_a_rotation_keeps_norms_and_leaves_the_corner_and_the_class_token_alone(spec):
    @compiled
    def keys():
        encoding, params, ctx = start(spec, (3, 2), CLASSED)
        return encoding.qkv(params, Q[:7], K[:7], V[:7], ctx)[1]

    rotated = keys()
    assert_close((rotated**2).sum(-1), (K[:7] ** 2).sum(-1))
    assert_close(rotated[:2], K[:2])
    assert_differs(rotated[2], K[2])


def test_rope_mixed_starts_as_rope_axial_with_its_axes_turned():
    untilted = compiled(tilted_frequencies)(np.zeros(2), 8, 100.0)
    assert_close(turned("rope_mixed", frequencies=untilted), turned("rope_axial"))
    (encoding,) = parse_encoding("rope_mixed(base=100)").parts
    drawn = compiled(lambda: encoding.init_layer(jax.random.key(0), POOLED))()["frequencies"]
    assert_close(*(np.einsum("ahm,ahn->hmn", f, f) for f in (drawn, untilted)))
    assert_differs(drawn[:, 0], drawn[:, 1])


def test_rope_normalized_is_rope_axial_in_training_and_interpolates_on_a_finer_grid():
    coarse = turned("rope_normalized")
    assert_close(coarse, turned("rope_axial"))
    assert_close(turned("rope_normalized", (3, 5))[::2, ::2], coarse)
    assert_close(turned("rope_normalized(span=2)", (1, 3)), coarse[:1])


def test_alibi_2d_is_euclidean_and_spares_the_class_token():
    table = bias("alibi_2d", (4, 5), CLASSED)
    assert_close(table, table.swapaxes(1, 2))
    assert not table[:, 0].any() and not table.diagonal(axis1=1, axis2=2).any()
    assert_close(table[:, 1, -1], -5 * slopes(2))
    assert_close(table[:, 1:6, 1:6], linear_bias(np.arange(5)[:, None] - np.arange(5), 2))


def test_alibi_2d_has_a_gradient_for_learned_positions():
    def total(scale):
        encoding, params, ctx = start("alibi_2d", (1, 2), shown=lambda pos: scale * pos)
        return encoding.bias(params, None, None, ctx).sum()

    assert_close(compiled(jax.grad(total))(1.0), -2 * slopes(2).sum())


def test_swin_uses_every_entry_with_opposite_offsets_about_the_centre():
    entry = compiled(lambda: entry_of(Context.on_grid((2, 3), POOLED).distance, (3, 5)))()
    assert (entry + entry.T == 14).all() and set(entry.flat) == set(range(15))


def test_swin_has_three_entries_for_the_class_token():
    table, extra = Q[:15, 0, :2].reshape(3, 5, 2), K[:3, 0, :2]
    scores = bias("swin", dims=CLASSED, table=table, class_token=extra).T
    assert (scores[1:, 0] == extra[0]).all() and (scores[0, 1:] == extra[1]).all()
    assert (scores[0, 0] == extra[2]).all()
    assert_close(scores[1:, 1:], bias("swin", table=table).T)


def test_swin_resizes_or_clips_for_another_grid():
    table, larger = Q[:15, 0, :2].reshape(3, 5, 2), dataclasses.replace(POOLED, train_grid=(4, 5))
    for spec, expected in [
        ("swin", compiled(resized)(table, (7, 9), "bicubic")),
        ("swin(resize=None)", np.pad(table, [(2, 2), (2, 2), (0, 0)], "edge")),
    ]:
        assert_close(bias(spec, (4, 5), table=table), bias("swin", (4, 5), larger, table=expected))


def test_irpe_starts_as_plain_attention():
    (encoding,) = parse_encoding("irpe(on='qkv')").parts
    fresh = encoding.init_layer(None, POOLED)
    assert_close(attended(encoding.spec, **fresh)[1], PLAIN)


@pytest.mark.parametrize("ratio", [0.5, 1.9, 32])
def test_the_index_of_irpe_is_odd_and_rises_to_its_bound(ratio):
    index = compiled(piecewise)(np.arange(-300.0, 301), ratio)
    assert (index == -index[::-1]).all() and (np.diff(index) >= 0).all()
    assert index[-1] == int(2 * ratio)


@pytest.mark.parametrize("mapping", ["product", "cross", "euclidean", "quantization"])
def test_only_two_mappings_of_irpe_are_blind_to_direction(mapping):
    scores = bias(f"irpe(mapping={mapping!r}, mode='bias')")
    assert (scores == scores.swapaxes(1, 2)).all() == (mapping in ("euclidean", "quantization"))


def test_gta_is_plain_attention_at_one_place_and_a_rope_without_values():
    assert_close(attended("gta", shown=lambda pos: 0 * pos + 1)[1], PLAIN)
    # A turn down 2 rows and 3 along 3 columns, and half of each, with the axes alternating.
    frequencies = np.pi * np.array([[[0.5, 0, 1, 0]] * 2, [[0, 1, 0, 2]] * 2])
    weights, out = attended("rope_mixed", frequencies=frequencies)
    assert_close(attended("gta(max_frequency=[1, 3], values=False)")[1], out)
    with_values = attended("gta(max_frequency=[1, 3])")
    assert_close(with_values[0], weights)
    assert_differs(with_values[1], out)


@pytest.mark.parametrize(
    "spec", ["sincos_2d", "grouped_sincos", "swin(resize=None)", *RELATIVE[:5]]
)
def test_randomized_positions_are_accepted_without_a_table_to_fit(spec):
    parse_encoding(f"randomized+{spec}").check(Setup(dims=POOLED, span=3, grid=(2, 3)))


@pytest.mark.parametrize(
    ("spec", "width", "message"),
    [
        ("randomized+learned_2d", 16, "not cells of the grid"),
        ("randomized(max_position=3)+learned_2d", 16, "not cells of the grid"),
        ("shifted+sincos_2d(resize='bicubic')", 16, "Remove the option `resize`"),
        ("randomized+swin", 16, "resize=None"),
        ("sincos_2d", 18, "multiple of 4"),
        ("sincos_2d(frequencies='big_vision')", 4, "no effect"),
        *[(spec, 12, "rotate 6 .* a multiple of 4") for spec in RELATIVE[:4]],
        ("rope_axial(base=3)", 8, "no effect"),
        ("irpe(mode='bias', on='kv')", 16, "no term on values"),
        ("irpe(ratio=0.4)", 16, "from 0.5 to 32"),
        ("irpe(on='kk')", 16, "qkv"),
        ("gta(max_frequency=[1])", 16, "two numbers"),
        ("gta+irpe(on='v')", 16, "values=False"),
        ("grouped_sincos(group_width=6)", 16, "6 leaves 10 of 16"),
        ("grouped_sincos(group_width=16)", 16, "leaves 0"),
        ("grouped_sincos(base=3)", 8, "no effect"),
    ],
)
def test_refusals(spec, width, message):
    setup = Setup(dims=dataclasses.replace(POOLED, width=width), span=3, grid=(2, 3))
    with pytest.raises(UsageError, match=message):
        parse_encoding(spec).check(setup)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        "randomized(max_position=40)+rope_axial+swin(resize=None)+irpe(mapping='cross', on='qkv')",
        "sincos_2d(resize='bicubic_antialias')+gta+irpe(mapping='euclidean', mode='bias', on='qk')",
    ],
)
def test_the_laws_hold_with_options_and_schemes(spec):
    findings = list(check(spec))
    assert len(findings) >= 5 and not [finding for finding in findings if finding.problem]
