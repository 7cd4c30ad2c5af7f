"""Relevance is conserved, and padding leaves its pattern only at the border."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from inspected import model_of, subject_of

from pe_research.errors import UsageError
from pe_research.inspection.diagnostics import DIAGNOSTICS, diagnose
from pe_research.inspection.relevance import relevance
from pe_research.models import Block


def parts(spec, kind="decoder", **overrides):
    model = model_of(spec, kind, model__layers=2, **overrides)
    random = np.random.default_rng(1)
    weights = jax.tree.map(lambda a: a + random.normal(0, 0.05, a.shape).astype("f"), model.weights)
    model.weights.update(weights)  # So that there are biases.
    reader = subject_of(model).reader
    return reader.measure(relevance, reader.examples, 4)


@pytest.mark.parametrize(
    ("spec", "kind", "norm"), [("rope", "decoder", "pre"), ("sinusoidal+alibi", "encoder", "post")]
)
def test_the_parts_add_up_to_the_logit(spec, kind, norm):
    found = parts(spec, kind, model__norm=norm)
    logit, sums = found.pop("logit"), [part.reshape(4, -1).sum(-1) for part in found.values()]
    np.testing.assert_allclose(sum(sums), logit, atol=1e-5)
    assert all(abs(part).max() > 1e-3 for part in sums)


def test_with_no_encoding_position_gets_nothing():
    assert not parts("none")["position"].any()


def test_a_hook_with_no_rule_is_named():
    assert "logits" in diagnose(subject_of(model_of("cope")), ["pe_lrp"])[1]["pe_lrp"]


def test_a_norm_with_no_rule_is_an_error(monkeypatch):
    monkeypatch.setattr(Block, "normalizer", lambda _, dtype, name: nn.GroupNorm(2, name=name))
    with pytest.raises(UsageError, match="no relevance rule for the GroupNorm norm1"):
        diagnose(subject_of(model_of("alibi")), ["pe_lrp"])


def test_padding_shows_within_the_reach_of_the_convolution_only():
    model = model_of("peg", "vit", model__layers=2, train__resolution=16)
    table = DIAGNOSTICS["ppp"](subject_of(model)).charts[""].table
    pattern = table.difference.to_numpy().reshape(2, 4, 4)
    border = np.pad(np.zeros((2, 2), bool), 1, constant_values=True)
    assert not pattern[0].any() and ((pattern[1] > 1e-5) == border).all()
