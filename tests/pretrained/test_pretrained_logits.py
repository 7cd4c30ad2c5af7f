"""Checkpoints give the log probabilities that the transformers library gave."""

import json
from pathlib import Path

import numpy as np
import pytest
from checkpoints import VARIANTS, checkpoint_logits, write_checkpoint
from needs import require
from scipy.special import log_softmax

from pe_research.errors import UsageError
from pe_research.pretrained import open_checkpoint

TINY, REAL = (
    json.loads(Path(__file__).with_name(f).read_text()) for f in ("tiny.json", "real.json")
)


def log_probabilities(checkpoint, ids):
    logits = checkpoint_logits(checkpoint, ids).astype(float)
    return log_softmax(logits, -1)[np.arange(len(ids) - 1), ids[1:]]


def from_the_hub(name):
    case = REAL["cases"][name]
    try:
        checkpoint = open_checkpoint(name, case["revision"])
    except UsageError as error:
        require("Hub did not give" not in str(error), str(error))
        raise
    assert checkpoint.revision == case["revision"] and checkpoint.tokenizer.is_file()
    return log_probabilities(checkpoint, case["ids"]), case


@pytest.mark.parametrize("name", VARIANTS)
def test_a_tiny_checkpoint_agrees_with_the_library(name, tmp_path):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, VARIANTS[name]))
    found = log_probabilities(checkpoint, TINY["ids"])
    np.testing.assert_allclose(found, TINY["cases"][name], rtol=0, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM-135M"])
def test_a_real_checkpoint_agrees_with_the_library(name):
    found, case = from_the_hub(name)
    np.testing.assert_allclose(found, case["float32"], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_pythia_agrees_as_far_as_float32_allows():
    """For single tokens, the library's own float32 is more than 1e-3 from its float64."""
    found, case = from_the_hub("EleutherAI/pythia-70m")
    rounding = np.abs(np.subtract(case["float32"], case["float64"])).max()
    assert 1e-3 < rounding < 2e-3
    assert np.abs(found - case["float32"]).mean() < 1e-3
    np.testing.assert_allclose(found, case["float64"], rtol=0, atol=3 * rounding)
