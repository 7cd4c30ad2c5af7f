"""What is read from inside a model is what it computes, and not reading it costs nothing."""

import dataclasses

import jax
import numpy as np
import pytest
from inspected import SLOPES, model_of, subject_of
from numpy.testing import assert_allclose
from scipy import special

from pe_research.core import Context, make_key
from pe_research.core.taps import Recorder
from pe_research.training.data import some

PROMPT = [1, 0, 0, 1, 1]


def normed(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def with_rope(vectors):
    angles = np.arange(len(vectors))[:, None, None] * 10.0 ** -np.arange(4)
    return (vectors[..., ::2] + 1j * vectors[..., 1::2]) * np.exp(1j * angles)


@pytest.mark.parametrize("kind", ["decoder", pytest.param("encoder", marks=pytest.mark.slow)])
def test_activations_equal_a_direct_computation(kind):
    model, causal = model_of("rope+alibi", kind, model__layers=2), kind == "decoder"
    answer, tokens = ([1], [*PROMPT, 2, 1]) if causal else ([], PROMPT + [2] * 5)
    found, weights = model.activations(PROMPT, answer), model.weights
    offset = np.subtract.outer(*[np.arange(len(tokens))] * 2)
    x = 4.0 * weights["embedding"][tokens]
    assert found["coords"].ravel().tolist() == [*range(len(tokens))]
    assert_allclose(found["stream"][0], x, atol=1e-6)
    for layer in range(2):
        kernel = {name: part.get("kernel") for name, part in weights[f"block{layer}"].items()}
        q, k, v = ((normed(x) @ kernel[n]).reshape(-1, 2, 8) for n in ("query", "key", "value"))
        logits = np.einsum("qhf,khf->hqk", with_rope(q), with_rope(k).conj()).real / 8**0.5
        logits -= SLOPES[:, None, None] * np.abs(offset)
        logits = np.where(causal & (offset < 0), -np.inf, logits)
        attention = special.softmax(logits, -1)
        out = np.einsum("hqk,khd->qhd", attention, v).reshape(-1, 16) @ kernel["out"]
        neurons = np.maximum(normed(x + out) @ kernel["mlp_in"], 0)
        x = x + out + neurons @ kernel["mlp_out"]
        expected = {"q": q, "k": k, "v": v, "logits": logits, "attention": attention}
        for name, array in (expected | {"attention_output": out, "neurons": neurons}).items():
            assert_allclose(found[name][layer], array, atol=2e-5, err_msg=name)
        assert_allclose(found["stream"][layer + 1], x, atol=2e-5)
    final = normed(x)[len(PROMPT) :] @ weights["head"]["kernel"]
    assert_allclose(model.apply(PROMPT, answer), final, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoding",
    [
        "bam",
        "cope",
        "fox",
        "path",
        "randomized(max_position=128)+transformer_xl",
        "rope+self_extend",
        "stick_breaking(remainder=False)",
        "tape",
        "xpos",
    ],
)
def test_the_weights_that_are_read_are_those_that_the_model_used(encoding):
    model = model_of(encoding)
    found = model.activations(PROMPT * 3, [1, 0])
    mixed = np.einsum("hqk,khd->qhd", found["attention"][0], found["v"][0]).reshape(-1, 16)
    out = mixed @ model.weights["block0"]["out"]["kernel"]
    assert_allclose(found["attention_output"][0], out, atol=2e-5)


@pytest.mark.parametrize("kind", ["decoder", pytest.param("vit", marks=pytest.mark.slow)])
def test_unused_taps_leave_the_program_as_it_was(kind, monkeypatch):
    trained = model_of("sinusoidal+rope", kind)
    model, example = trained._recipe.model, some(subject_of(trained).reader.examples, np.array(0))

    def program(tap):
        def loss(weights, example):
            key = make_key(0)
            ctx = Context.of(example, model.dims, key=key, example_key=key, train=True, _tap=tap)
            return model.logits(weights, example, ctx, 1).sum()

        return jax.jit(jax.value_and_grad(loss)).lower(trained.weights, example).as_text()

    unused, changed = program(None), program(Recorder({"neurons": lambda h: 2 * h}))
    monkeypatch.setattr(Context, "tap", lambda self, point, value: value)
    assert unused == program(None) != changed


@pytest.mark.slow
@pytest.mark.parametrize("random", [True, False])
def test_each_example_draws_its_own_positions(random):
    model = model_of("randomized(max_position=128)+sinusoidal")
    model.weights["embedding"][:] = 0
    shared = subject_of(model).reader
    reader = dataclasses.replace(shared, random_positions=random)
    added = reader.activations(shared.examples, 32, "stream")["stream"][:, 0]
    assert len(np.unique(added.round(3), axis=0)) == (32 if random else 1)


def test_batches_are_read_whole_and_in_order():
    model = model_of("alibi")
    reader = subject_of(model).reader
    stream = reader.activations(reader.examples, 21, "stream")["stream"]
    assert_allclose(stream[:, 0], 4 * model.weights["embedding"][reader.examples.tokens[:21, :-1]])
