"""The closed-form extensions, on one layer of attention that is well past its training length."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkers import CHECKERS, extension
from closed_forms import CLOSED_FORMS
from tiny import recipe_of

from pe_research.checking import laws
from pe_research.checking.subject import Subject
from pe_research.core import Context, Dims, Setup, UsageError, attend, make_key
from pe_research.core.attention import attention_weights
from pe_research.encodings import parse_encoding
from pe_research.encodings.extension.base_bound import base_bound, lead
from pe_research.runs.extensions import extended
from pe_research.training.settings import EvalSettings

FIXED_FREQUENCIES = ["linear", "ntk", "abf", "yarn", "llama3", "giraffe"]
L, N, HEADS, WIDTH = 8, 27, 3, 8
Q, K, V = np.random.default_rng(0).normal(size=(3, N, HEADS, WIDTH)).astype(np.float32)
IDS = (np.arange(N) % 5 == 3).astype(int)  # 1 is the separator.
DISTANCE = np.subtract.outer(np.arange(N), np.arange(N))
PAST = DISTANCE >= 0
THETA = 1e4 ** (-np.arange(0, WIDTH, 2) / WIDTH)


def context(trained=L, final=N, layer=3, ids=IDS):
    dims = Dims(width=HEADS * WIDTH, heads=HEADS, layers=4, causal=True, train_tokens=trained + 1)
    ctx = Context.at(np.arange(N), dims, layer=layer, key=make_key(0))
    tags = {"separator": np.ones(N, int), "document": np.arange(N) // 10}
    return ctx.with_keys(ids=ids, tags=tags).replace(length=final + 1)


@functools.cache
def logits(spec, **sizes):
    """Zero for later keys."""
    ctx = context(**sizes)
    encoding = parse_encoding(spec).at_layer(ctx.layer)
    found = extension.logits(encoding, Q, K, ctx) + encoding.bias({}, Q, K, ctx)
    return np.where(PAST, found, 0)


def rope_at(distance):
    """RoPE's logits by complex numbers, at a distance for each pair of tokens and of channels."""
    q, k = (a.astype(float).view(complex) for a in (Q, K))
    turns = np.broadcast_to(np.exp(1j * distance * THETA), (N, N, WIDTH // 2))
    return PAST * np.einsum("qhm,khm,qkm->hqk", q, k.conj(), turns).real / WIDTH**0.5


def frequencies(spec, width, trained):
    ctx = Context.at([0], Dims(width=width, heads=1, train_tokens=trained))
    return parse_encoding(spec).parts[-1].frequencies({}, ctx)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(CLOSED_FORMS) - set(FIXED_FREQUENCIES) | {"yarn"}))
def test_a_row_is_the_same_in_blocks_alone_and_with_other_later_tokens(name):
    encoding, plain = parse_encoding(name), "alibi" if "alibi" in name else "rope"
    assert name == "sliding_window" or abs(logits(name) - logits(plain)).max() > 0.01

    def three_ways(q, k, v):
        def alone(row):
            later = jnp.arange(N) > row
            others = (jnp.where(later[:, None, None], 1 - 2 * a, a) for a in (k, v))
            ctx = context(ids=jnp.where(later, 1 - IDS, IDS)).rows(row, 1)
            return attend(encoding, {}, q[row][None], *others, ctx).out[0]

        dense, blocks = (attend(encoding, {}, q, k, v, context(), n).out for n in (None, 5))
        return dense, blocks, jax.lax.map(alone, jnp.arange(N))

    traced = jax.jit(three_ways).trace(Q, K, V)
    dense, blocks, alone = traced.lower().compile()(Q, K, V)
    assert_close(blocks, dense)
    assert_close(alone, dense)
    assert "callback" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_in_query_blocks_no_array_grows_faster_than_the_length(name):
    def largest(size):
        def attention(x):
            ctx = Context.at(jnp.arange(size), context().dims, layer=3, key=make_key(0))
            ctx = ctx.with_keys(tags={"separator": ctx.keys.ids})
            return attend(parse_encoding(name), {}, x, x, x, ctx, 16).out

        program = jax.make_jaxpr(attention)(jax.ShapeDtypeStruct((size, HEADS, WIDTH), "float32"))
        shapes = set(re.findall(r"\w\[(\d[\d,]*)\]", str(program)))
        return max(np.prod([int(side) for side in shape.split(",")]) for shape in shapes)

    assert largest(4096) == HEADS * 16 * 4096


class Stretched(Subject):
    """Its examples are four times as long as those that it was first trained on."""

    def __init__(self, spec):
        super().__init__(parse_encoding(spec), "decoder")
        self.model = dataclasses.replace(self.model, train_tokens=5)


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["dynamic_ntk", "gali(chunk=5)+alibi_interpolation"])
def test_with_the_final_length_as_n_cached_decoding_is_the_full_pass(spec):
    subject = Stretched(spec)
    assert subject.model.dims.layers > 1
    assert subject.example.length - 1 >= 4 * subject.model.dims.original_length
    assert not laws.cache_agrees(subject)


@pytest.mark.parametrize(
    ("spec", "same", "sizes"),
    [
        ("linear(factor=1)", "rope", {}),
        ("yarn(factor=1)", "rope", {}),
        ("abf(base=1e4)", "rope", {}),
        ("giraffe(power=0)", "rope", {}),
        ("giraffe(power=0, factor=3)", "linear(factor=3)", {}),
        ("ntk(factor=8)", "abf(base=16e4)", {}),
        ("dynamic_ntk(factor=2)", "rope", {"trained": 40}),
        ("dynamic_ntk", f"ntk(factor={N / L})", {}),
        ("entropy_abf", "abf", {"trained": N}),
        ("entropy_abf", "abf", {"layer": 1}),
        ("rope+yarn(layers=[0])", "rope", {}),
        ("rope(layers=[0])+yarn", "none", {}),
        ("self_extend(window=27)", "rope", {}),
        ("self_extend", "self_extend(window=10)", {"trained": 40}),
        ("string(shift=5, local=5, amplitude=1)", "rope", {}),
        ("rerope(window=27)", "rope", {"trained": N}),
        ("rerope(window=3, leak=1)", "rope", {"trained": N}),
        ("rerope(window=0)", "none", {"trained": N}),
        ("gali", "rope", {"trained": N}),
        ("ms_poe(ratio_min=2, ratio_max=2)", "linear(factor=2)", {}),
        ("ms_poe", "rope", {"layer": 1}),
        ("hirope(window=27)", "rope", {}),
        ("hirope(token_share=1)", "rope", {}),
        ("alibi_interpolation", "alibi", {"trained": 40}),
        ("alibi_interpolation", f"alibi_interpolation(factor={N / L})", {}),
    ],
)
def test_special_cases(spec, same, sizes):
    assert_close(logits(spec, **sizes), logits(same, **sizes))


def test_linear_is_rope_at_interpolated_positions():
    assert_close(logits("linear(factor=2.5)"), rope_at(DISTANCE[..., None] / 2.5))


@pytest.mark.parametrize("spec", ["yarn(factor=4)", "string(amplitude=1.1386294)"])
def test_the_amplitude_is_squared_and_spares_channels_that_do_not_rotate(spec):
    gain = np.where(np.arange(WIDTH) < 4, (1 + 0.1 * np.log(4)) ** 2, 1)
    found = logits(f"rope(rotary_width=4, layout='half')+{spec}").diagonal(axis1=1, axis2=2)
    assert_close(found, (Q * K * gain).sum(-1).T / WIDTH**0.5)


@pytest.mark.parametrize("trained", [1, 2, 6, 128, 4096, 10**7])
def test_yarn_interpolates_low_frequencies_most_at_any_training_length(trained):
    slowed = frequencies("linear(factor=1)", 32, trained) / frequencies("yarn", 32, trained)
    assert slowed[0] == 1 and (np.diff(slowed) >= 0).all() and slowed[-1] <= 4


def test_llama3_has_its_published_bands():
    plain, found = (frequencies(f"rope(base=5e5)+{s}", 128, 8192) for s in ("abf", "llama3"))
    assert (np.sum(found == plain), np.sum(found == plain / 8)) == (29, 29)


@pytest.mark.parametrize("name", [*FIXED_FREQUENCIES, "dynamic_ntk"])
def test_the_lowest_frequencies_match_the_references_too(name, monkeypatch):
    """The files' absolute tolerance is larger than those."""
    monkeypatch.setattr(extension, "logits", lambda *_: [None])
    for case in json.loads((Path(__file__).parents[1] / f"vectors/{name}.json").read_text())[
        "cases"
    ]:
        inputs = {key: np.array(value) for key, value in case["inputs"].items()}
        found = CHECKERS[name](case["settings"], inputs)["inv_freq"]
        np.testing.assert_allclose(found, case["outputs"]["inv_freq"], rtol=1e-5)


def test_entropy_abf_doubles_the_query_at_the_square_of_the_training_length():
    assert_close(logits("entropy_abf", trained=5)[:, 24], 2 * logits("abf", trained=5)[:, 24])


@pytest.mark.parametrize(
    ("option", "segment"), [("", (np.arange(N) + 1) // 5), ("segment_tokens=4", np.arange(N) // 4)]
)
def test_hirope_gives_its_low_frequencies_the_distance_in_segments(option, segment):
    is_slow_and_far = (DISTANCE >= 6)[..., None] & (np.arange(4) >= 2)
    apart = np.subtract.outer(segment, segment)[..., None] + 5
    expected = rope_at(np.where(is_slow_and_far, apart, DISTANCE[..., None]))
    assert_close(logits(f"hirope(window=6, {option})"), expected)


def gali_distances(chunk, window):
    """By the paper's steps, for each row; and the end of the row's chunk."""
    distance, ends = DISTANCE.astype(float), np.full(N, L)
    for start in range(L, N, chunk):
        end = min(start + chunk, N)
        group = np.ceil((end - window) / (L - window))
        own = np.arange(np.ceil((end - L) / (group - 1)), L)
        ids = np.append(np.arange(end - len(own)) / group, own)
        distance[start:end, :end], ends[start:end] = np.ceil(ids[start:, None]) - ids, end
    return distance, ends


@pytest.mark.parametrize(("chunk", "window"), [(1, 7), (5, 2)])
def test_gali_interpolates_logits_chunk_by_chunk(chunk, window):
    distance, _ = gali_distances(chunk, window)
    below, above = (rope_at(whole(distance)[..., None]) for whole in (np.floor, np.ceil))
    found = logits(f"gali(chunk={chunk}, window={window}, noise=False)")
    assert_close(found, below + distance % 1 * (above - below))


def test_galis_noise_is_at_fractional_distances_and_grows_with_them():
    distance, ends = gali_distances(5, 2)
    noise = logits("gali(chunk=5, window=2)") - logits("gali(chunk=5, window=2, noise=False)")
    fractional = (DISTANCE > 0) & (distance % 1 > 0)
    standard = noise[:, fractional] / (DISTANCE / ends[:, None])[fractional]
    assert not noise[:, ~fractional].any() and len(np.unique(standard)) > 0.99 * standard.size
    assert abs(standard.mean()) < 0.15 and abs(standard.std() - 1) < 0.1


def test_ms_poe_deals_its_ratios_out_anew_in_each_row():
    each = np.stack([rope_at(DISTANCE[..., None] / ratio) for ratio in (1.2, 1.4, 1.6)])
    error = abs(each - logits("ms_poe")).max(-1)[..., 1:]
    dealt = error.argmin(0)
    assert error.min(0).max() < 1e-5 and (np.sort(dealt, 0).T == [0, 1, 2]).all()
    assert len(np.unique(dealt, axis=1).T) > 3


def test_interpolated_alibi_has_the_biases_of_the_training_length():
    plain, found = (logits(spec) - logits("none") for spec in ("alibi", "alibi_interpolation"))
    assert_close(found, plain * L / N)


@pytest.mark.parametrize(
    ("spec", "seen"),
    [
        ("sliding_window", abs(DISTANCE) < L),
        ("sliding_window(window=3)", abs(DISTANCE) < 3),
        ("document_mask", np.equal.outer(np.arange(N) // 10, np.arange(N) // 10)),
    ],
)
@pytest.mark.parametrize("causal", [True, False])
def test_masks(spec, seen, causal):
    ctx = context()
    ctx = ctx.replace(dims=dataclasses.replace(ctx.dims, causal=causal, train_tokens=L + causal))
    weights = attention_weights(parse_encoding(spec), {}, Q, K, V, ctx)[0]
    assert ((weights > 0) == seen & (PAST | (not causal))).all()


@pytest.mark.parametrize(
    ("spec", "canonical"),
    [
        ("yarn(factor=8)", "rope+yarn(factor=8.0)"),
        ("pose+yarn", "pose+rope+yarn"),
        ("rope+xpos+linear", "rope+linear+xpos"),
        ("rope(layers=[1])+t5+rerope", "rope(layers=(1,))+t5+rerope(layers=(1,))"),
        ("alibi_interpolation", "alibi+alibi_interpolation"),
    ],
)
def test_canonical_specs_parse_back(spec, canonical):
    assert parse_encoding(spec).spec == canonical
    assert parse_encoding(canonical) == parse_encoding(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("rope+linear+yarn", "linear extends rope already"),
        ("rope+yarn+self_extend", "yarn extends rope already"),
        ("rope+self_extend+yarn", "self_extend extends rope already"),
        ("p_rope+yarn", "extends rope, not p_rope"),
        ("rope+xpos+string", "between rope and string"),
        ("rope+shaw+ms_poe", "has not rotated"),
        ("randomized+rope+yarn", "against the training length"),
        ("pose+rope+dynamic_ntk", "follows the number of tokens"),
        ("pose+rope+gali", "follows the number of tokens"),
        ("randomized+alibi+alibi_interpolation", "follows the number of tokens"),
        ("rope(layers=[0])+yarn(layers=[1])", "only in rope's layers"),
        ("alibi(layers=[0])+alibi_interpolation(layers=[1])", "only in alibi's layers"),
        ("rope(rotary_width=2)+ntk", "Use linear"),
        ("rope(base=1)+yarn", "a base above 1"),
        ("linear(factor=0.5)", "factor must be from 1"),
        ("yarn(beta_fast=0.5)", "at least its beta_slow"),
        ("llama3(low_freq_factor=4)", "must be above"),
        ("string(local=3)", "exceeds its shift"),
        ("gali(window=8)", "must be below the 8 tokens"),
        ("ms_poe(ratio_max=1)", "at least ratio_min"),
        ("ms_poe(layers=[0, 1])", "leaves it none"),
        ("entropy_abf(exempt_layers=4)", "leaves it none"),
        ("hirope", "needs the tag 'separator'"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(UsageError, match=message):
        parse_encoding(spec).check(Setup(dims=context().dims, span=N))


@pytest.mark.parametrize(
    ("encoding", "kind", "fitting"),
    [
        ("rope", "decoder", "linear yarn rerope sliding_window"),
        ("rope", "encoder", "linear yarn sliding_window"),
        ("randomized+rope", "decoder", "linear sliding_window"),
        ("alibi", "decoder", "alibi_interpolation sliding_window"),
        *[(name, "decoder", "sliding_window") for name in ("none", "p_rope", "carope")],
        ("bipe(separators=[1])", "decoder", "sliding_window"),
    ],
)
def test_which_runs_an_extension_fits(encoding, kind, fitting):
    asked = ("linear", "yarn", "rerope", "alibi_interpolation", "sliding_window")
    found = extended(
        recipe_of(encoding=encoding, model__kind=kind), EvalSettings(lengths=(9,), extensions=asked)
    )
    assert set(found.recipes) == set(fitting.split())


@pytest.mark.parametrize(
    ("width", "base", "first"),
    [(128, 4300, 1077), (128, 5e5, 18438), (64, 1e4, 725), (16, 1e4, 91)],
)
def test_where_a_base_first_fails(width, base, first):
    found = lead(np.arange(first + 1), width, base)
    assert found[0] == width / 2 and found[:-1].min() >= 0 > found[-1]


def test_the_base_bound_is_the_papers():
    bound = base_bound(1024, 128)
    assert bound == pytest.approx(4.3e3, rel=0.02)
    assert lead(np.arange(1025), 128, bound).min() >= 0
    for width, message in [(2, "No base suits"), (7, "must be even")]:
        with pytest.raises(UsageError, match=message):
            base_bound(16, width)
