"""Extensions that search, fit or mix, and those that stretch a table."""

import dataclasses

import jax
import numpy as np
import pytest
from tiny import TINY, VIT

from pe_research.checking.subject import Subject, hasty_jit
from pe_research.core import Context, Dims, UsageError, make_key
from pe_research.core.attention import Sharpness, sharpness
from pe_research.encodings import parse_encoding
from pe_research.encodings.extension.attention_alignment import AttentionAlignment
from pe_research.encodings.extension.head_temperature import HeadTemperature
from pe_research.encodings.extension.longrope import evolve
from pe_research.models import ModelSettings
from pe_research.runs.extensions import extended
from pe_research.sweep import plan
from pe_research.sweep.expansion import expand
from pe_research.tasks import TextTask
from pe_research.training.fitting import fit_members, length_for, parts_to_fit
from pe_research.training.modalities import make_recipe
from pe_research.training.settings import TrainSettings


def test_the_search_tries_new_rising_factors_and_nears_the_best():
    best, first, seen = np.array([1.0, 1.5, 2.5, 4.5]), (1.0, 2.0, 4.0, 4.0), []

    def loss(factors):
        seen.append(factors)
        return float(((factors - best) ** 2).sum())

    tried = evolve(loss, first, 5.0, 16, 10, np.random.default_rng(0))
    assert len(set(seen)) == len(seen) == 16 + 10 * 8
    assert (np.diff(seen, prepend=1.0, append=5.0) >= 0).all()
    assert min(tried.values()) < min(tried[f] for f in seen[:16]) / 2
    assert tried == evolve(loss, first, 5.0, 16, 10, np.random.default_rng(0))


@dataclasses.dataclass
class Bowl:
    """A model whose loss is least at `best`. Its gradients point there if `sign` is 1."""

    best: np.ndarray
    sign: int = 1

    def loss(self, params):
        return float(((params["scale"] - self.best) ** 2).sum())

    def gradient(self, params, batch):
        return {"scale": self.sign * 2 * (params["scale"] - self.best)}

    def attention(self, params, original=False):
        tau = 0.8 if original else params["temperature"]
        return Sharpness(largest=1 / tau, entropy=0.6 if original else tau)


def test_temperatures_descend_from_the_best_constant_and_stay_above_one():
    start, best = {"scale": np.ones((1, 3))}, np.array([[0.5, 1.5, 1.9]])
    fit = HeadTemperature(steps=100).fit(start, Bowl(best), None)
    np.testing.assert_allclose(fit.params["scale"], [[1, 1.5, 1.9]], atol=0.02)
    misled = HeadTemperature().fit(start, Bowl(best, sign=-1), None)
    np.testing.assert_allclose(misled.params["scale"], 1.3)
    assert fit.after < misled.after < misled.before == fit.before


@pytest.mark.parametrize(("statistic", "tau"), [("largest", 0.8), ("entropy", 0.6)])
def test_alignment_finds_the_temperature_that_matches(statistic, tau):
    fit = AttentionAlignment(statistic=statistic).fit({"temperature": 1}, Bowl(None), None)
    assert fit.params["temperature"] == pytest.approx(tau) and fit.after < 1e-9 < fit.before


@pytest.mark.parametrize("spec", ["attention_alignment", "head_temperature"])
def test_a_temperature_scales_the_bias_too_and_sharpness_measures_the_rows(spec):
    q, k = np.random.default_rng(0).normal(size=(2, 5, 2, 4)).astype(np.float32)
    scale = np.array([2, 2 if spec == "attention_alignment" else 3], np.float32)
    params = {"attention_alignment.temperature": 0.5, "head_temperature.scale": scale[None]}
    encoding, dims = parse_encoding(f"alibi+{spec}"), Dims(width=8, heads=2, causal=True)
    found = jax.jit(
        lambda q: sharpness(encoding, params, q, k, k, Context.at(np.arange(5), dims, layer=0), 2)
    )(q)
    distance, slopes = np.arange(5)[:, None] - np.arange(5), np.array([2**-4, 2**-8])
    logits = np.einsum("qhd,khd->hqk", q, k) / 2 - slopes[:, None, None] * distance
    weights = np.exp(logits * scale[:, None, None]) * (distance >= 0)
    weights /= weights.sum(-1, keepdims=True)
    entropy = -(weights * np.log(weights + 1e-30)).sum(-1)
    np.testing.assert_allclose(found, [weights.max(-1).mean(), entropy.mean()], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "length", "rows"),
    [
        ("", 3, [0, 1, 2]),
        ("", 7, [0, 0.5, 1, 1.5, 2, 2.5, 3]),
        ("(factor=2)", 9, [0, 0.5, 1, 1.5, 2, 2.5, 3, 3, 3]),
    ],
)
def test_only_trained_rows_of_a_table_are_interpolated(options, length, rows):
    table = np.array([0, 1, 2, 3, 99, 99, 99, 99, 99, 99], np.float32)[:, None]
    encoding = parse_encoding(f"learned(max_position=10)+table_interpolation{options}")
    dims = Dims(width=1, heads=1, causal=True, train_tokens=5)  # Its last slot predicts nothing.
    embed = jax.jit(lambda t: encoding.embed(t, 0, Context.at(np.arange(length + 1), dims)))
    np.testing.assert_allclose(embed({"learned.table": table})[:length, 0], rows)


@pytest.mark.parametrize(
    ("config", "encoding", "extension", "reason"),
    [
        (TINY, "randomized+learned", "table_interpolation", "the scheme before it"),
        (TINY, "rope", "table_interpolation", "It extends learned"),
        (VIT, "learned_2d", "table_interpolation(factor=2)", "Remove the option factor"),
        (VIT, "learned_2d", "table_interpolation", ""),
        (VIT, "rope", "attention_buckets", "is for sequences"),
        (TINY, "learned(max_position=32)", "head_temperature", "is fitted at length 24"),
        (TINY, "rope", "longrope(factors=[1, 2])", "needs 4 factors"),
    ],
)
def test_an_extension_that_does_not_fit_says_why(config, encoding, extension, reason):
    sweep = expand(config, {"encoding": encoding, "eval.extensions": extension})
    skipped = extended(sweep.runs[0].recipe(), sweep.evaluation).skipped
    assert reason in skipped[extension] if reason else not skipped


def test_a_method_that_must_be_fitted_cannot_be_trained_with():
    for spec in ("longrope", "attention_alignment", "head_temperature(steps=5)"):
        with pytest.raises(UsageError, match=r"eval\.extensions"):
            expand(TINY, {"encoding": spec})
    for spec in ("longrope(factors=[1, 2, 3, 4])", "head_temperature", "attention_buckets"):
        assert expand(TINY, {"encoding": spec}).runs


def test_frequencies_are_fitted_before_temperatures():
    sweep = expand(TINY, {"encoding": "rope", "eval.extensions": "head_temperature+longrope"})
    recipe = sweep.runs[0].recipe()
    (both,) = extended(recipe, sweep.evaluation).recipes.values()
    assert [part.name for part in parts_to_fit(recipe, both)] == ["longrope", "head_temperature"]


def test_a_plan_counts_searches_and_ensembles():
    def seconds(extension):
        return plan(TINY, {"encoding": "rope", "eval.extensions": extension}).core_seconds

    assert seconds("longrope(rounds=20)") > seconds("longrope") > seconds("yarn")
    assert seconds("attention_buckets") > seconds("attention_buckets(bases=[9])") == seconds("yarn")


@dataclasses.dataclass(frozen=True)
class OnlyValidation(TextTask):
    name = "only_validation"
    token_bytes, ends_sentence = np.ones(6, int), np.zeros(6, bool)
    period: int = 3

    def tokens(self, stream):
        assert stream == "validation"
        return np.arange(200) ** 2 // 7 % self.period


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["longrope", "head_temperature(steps=10)", "attention_alignment"])
def test_a_fit_reads_only_validation_text_and_each_member_has_its_own(spec):
    model = ModelSettings(kind="decoder", layers=1, width=8, heads=1)
    plain = make_recipe(
        OnlyValidation(), parse_encoding("rope"), model, TrainSettings(max_length=8)
    )
    recipe = dataclasses.replace(plain, encoding=parse_encoding(f"rope+{spec}"))
    init = hasty_jit(lambda seed: recipe.model.init(make_key(seed)))
    weights = jax.tree.map(lambda *a: np.stack(a), init(0), init(1), init(0))
    fit = fit_members(recipe, parts_to_fit(plain, recipe)[0], weights, [0, 1, 0])
    assert fit["length"] == length_for(recipe, 4) == 32
    assert all(np.array(fit["after"]) <= fit["before"]) and fit["after"] != fit["before"]
    for values in (fit["after"], *fit["params"].values()):
        assert values[0] == values[2]
    assert fit["after"][0] != fit["after"][1]


@pytest.mark.slow
def test_an_ensemble_mixes_plain_models_in_scoring_and_in_greedy_decoding():
    subject = Subject(parse_encoding("attention_buckets(bases=[2, 500])"), "decoder")
    weights, example = subject.weights, subject.example
    plain = weights | {"encoding": {place: {} for place in weights["encoding"]}}
    models = [
        dataclasses.replace(subject.model, encoding=parse_encoding(f"rope(base={base})"))
        for base in (2, 500)
    ]
    runs = hasty_jit(
        lambda e: [model.logits(plain, e, subject.context(e), subject.slots) for model in models]
    )

    def mixed(tokens):
        logits = np.array(runs(dataclasses.replace(example, tokens=tokens)))
        shares = np.exp(logits.max(-1, keepdims=True))
        assert abs(logits[0] - logits[1]).max() > 0.01
        return (shares * logits).sum(0) / shares.sum(0)

    def predict(example):
        arguments = weights, example, subject.context(example), subject.slots
        return *subject.model.predict(*arguments), subject.model.logits_by_slot(*arguments)(3)

    logits, answer, row = hasty_jit(predict)(example)
    np.testing.assert_allclose(row, logits[3], atol=1e-5)
    np.testing.assert_allclose(logits, mixed(example.tokens), atol=1e-5)
    own = np.concatenate([example.tokens[: int(example.answer_start)], answer])
    assert mixed(own).argmax(-1).tolist() == answer.tolist()
