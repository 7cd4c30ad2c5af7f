import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_research.core import Context, Example, make_key
from pe_research.core.dropout import dropout
from pe_research.encodings import parse_encoding
from pe_research.models import ModelSettings, build_model

PROMPT, SLOTS = 5, 12
INDEX = jnp.arange(PROMPT + SLOTS)
EXAMPLE = Example(INDEX % 7, INDEX[:, None], INDEX >= PROMPT, PROMPT, PROMPT + SLOTS)


def model_of(spec, kind="encoder", **settings):
    settings = {"layers": 2, "width": 16, "heads": 2, "dropout": 0.0} | settings
    model = build_model(ModelSettings(kind=kind, **settings), parse_encoding(spec), 7, 7)
    return model, jax.jit(model.init)(make_key(0))


def predictor(model, weights):
    def predict(example):
        key = make_key(1)
        ctx = Context.of(example, model.settings.dims, key=key, example_key=key)
        return model.predict(weights, example, ctx, SLOTS)

    return jax.jit(predict)


def test_greedy_decoding_equals_a_fresh_pass_for_each_token():
    model, weights = model_of("randomized(max_position=64)+learned+rope", "decoder")
    weights["embedding"] *= 20  # So that the tokens matter as much as their positions.
    predict = predictor(model, weights)
    _, generated = predict(EXAMPLE)
    example = EXAMPLE
    for slot in range(SLOTS):
        token = predict(example)[0][slot].argmax()
        example = dataclasses.replace(example, tokens=example.tokens.at[PROMPT + slot].set(token))
    assert generated.tolist() == example.tokens[PROMPT:].tolist()
    assert len(set(generated.tolist())) > 1


def test_an_encoder_never_sees_the_answer():
    predict = predictor(*model_of("rope"))
    logits, _ = predict(EXAMPLE)
    for slot, seen in [(PROMPT - 1, True), (PROMPT, False), (-1, False)]:
        changed = dataclasses.replace(EXAMPLE, tokens=EXAMPLE.tokens.at[slot].set(0))
        assert (predict(changed)[0] != logits).any() == seen


def test_alibi_alone_adds_no_parameters_and_no_absolute_position():
    (model, weights), (_, plain) = model_of("alibi"), model_of("none")
    jax.tree.map(np.testing.assert_array_equal, weights, plain)
    predict = predictor(model, weights)
    moved = dataclasses.replace(EXAMPLE, coords=EXAMPLE.coords + 100)
    np.testing.assert_array_equal(predict(moved)[0], predict(EXAMPLE)[0])


def test_a_seed_gives_the_same_backbone_whatever_the_encoding():
    (_, plain), (_, rich) = model_of("none"), model_of("learned+transformer_xl")
    assert jax.tree.leaves(rich.pop("encoding")) and not jax.tree.leaves(plain.pop("encoding"))
    jax.tree.map(np.testing.assert_array_equal, plain, rich)


def test_weights_start_as_in_the_study():
    _, weights = model_of("learned", width=256, layers=1)
    spread_after_truncation = 0.8796
    for array, scale in [
        (weights["embedding"], 0.02),
        (weights["encoding"]["shared"]["learned.table"], 1.0),
        (weights["block0"]["query"]["kernel"], 1 / 16),
        (weights["block0"]["mlp_out"]["kernel"], 1 / 32),
    ]:
        assert array.std() == pytest.approx(scale * spread_after_truncation, rel=0.05)
        assert abs(array).max() <= 2 * scale


def test_dropout_has_its_rate_and_independent_masks():
    ctx = Context.at(np.arange(400), ModelSettings().dims, layer=0, key=make_key(0))
    ones = jnp.ones((400, 100))
    first, *others = (
        np.array(dropout(ones, 0.1, site, context))
        for site, context in [
            ("mlp", ctx),
            ("attention", ctx),
            ("mlp", ctx.replace(layer=1)),
            ("mlp", ctx.replace(example_key=make_key(9))),
        ]
    )
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.006)
    assert first.max() == pytest.approx(1 / 0.9)
    for other in [*others, np.roll(first, 1, 0), np.roll(first, 1, 1)]:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


def test_an_encoding_can_be_limited_to_chosen_layers():
    plain, last, both, everywhere = (
        model_of(spec) for spec in ("none", "shaw(layers=[1])", "shaw(layers=[0, 1])", "shaw")
    )
    assert [bool(last[1]["encoding"][f"layer{n}"]) for n in (0, 1)] == [False, True]
    ctx = Context.at(INDEX, plain[0].dims).with_keys(ids=EXAMPLE.tokens)
    (plain, plain_cache), (last, last_cache), (both, _), (everywhere, _) = (
        jax.jit(lambda m=model, w=weights: m.network.apply({"params": w}, ctx))()
        for model, weights in (plain, last, both, everywhere)
    )
    np.testing.assert_array_equal(last_cache[1]["x"], plain_cache[1]["x"])
    np.testing.assert_array_equal(both, everywhere)
    assert abs(last - plain).max() > 1e-3 and abs(last - both).max() > 1e-3


def test_given_tokens_are_fed_to_a_decoder_and_the_others_are_its_own():
    model, weights = model_of("learned", "decoder")
    weights["embedding"] *= 20
    predict = predictor(model, weights)
    given = (INDEX >= PROMPT) & (INDEX % 2 == 0)
    example = dataclasses.replace(EXAMPLE, given=given)
    _, generated = predict(example)
    whole = example.tokens.at[PROMPT:].set(generated)
    np.testing.assert_array_equal(whole[given], example.tokens[given])
    assert (whole != example.tokens).any()
    logits, again = predict(dataclasses.replace(example, tokens=whole))
    np.testing.assert_array_equal(again, generated)
    np.testing.assert_array_equal(logits.argmax(-1)[~given[PROMPT:]], generated[~given[PROMPT:]])
