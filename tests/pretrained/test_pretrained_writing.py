"""A written model, read back by the reader that is pinned to the library, has the same logits."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from checkpoints import VARIANTS, checkpoint_logits, drawn, model_logits, write_checkpoint
from safetensors.numpy import load_file
from scipy.special import softmax

from pe_research.core import make_key
from pe_research.encodings import parse_encoding
from pe_research.errors import UsageError
from pe_research.models import ModelSettings, build_model
from pe_research.pretrained import open_checkpoint
from pe_research.pretrained.families import FAMILIES
from pe_research.pretrained.positions import positions_of
from pe_research.pretrained.writing import converted

IDS = np.random.RandomState(1).randint(12, size=50).tolist()
SCALES = "embedding_scale='sqrt', head_scale=0.5, attention_scale=0.2, layer_scale=0.1"
# The library's model type, and our block, encoding and other settings.
CASES = [
    ("llama", "llama", "rope+yarn(factor=2, beta_fast=4)", {"kv_heads": 2, "head_width": 12}),
    ("llama", f"llama(tied=True, out_bias=True, {SCALES})", "pose+rope+linear", {}),
    ("llama", "t5(mlp='geglu')", "rope(layout='half')+llama3", {}),
    ("llama", "llama(qkv_bias=True)", "rope+dynamic_ntk(factor=2)", {"kv_heads": 1}),
    ("qwen3", f"llama(qk_norm=True, {SCALES})", "rope+abf(base=50)", {}),
    ("phi3", "llama", "rope(rotary_width=4)+ntk", {"kv_heads": 2}),
    ("gpt_neox", "neox", "rope(rotary_width=6)+dynamic_ntk", {}),
    ("gpt_neox", "gpt2(norm_bias=False, qkv_bias=False)", "rope", {}),
    ("gpt2", f"gpt2({SCALES})", "learned(max_position=64)", {}),
    ("gpt2", "study(head_bias=False)", "learned(max_position=64)", {"norm": "pre"}),
]


def model_of(block, encoding, marker=None, **settings):
    sizes = {"kind": "decoder", "layers": 2, "width": 32, "heads": 4, "dropout": 0.0}
    settings = ModelSettings(block=block, **sizes | settings)
    model = build_model(settings, parse_encoding(encoding), 12, 12 if marker else 9)
    model = dataclasses.replace(model, train_tokens=33, marker=marker)
    shapes = jax.eval_shape(model.init, make_key(0))

    def weight(path, like):
        return drawn(jax.tree_util.keystr(path, simple=True), like.shape)

    return model, jax.tree.map_with_path(weight, shapes)


@pytest.mark.parametrize(("model_type", "block", "encoding", "settings"), CASES)
def test_the_written_model_has_our_logits(model_type, block, encoding, settings, tmp_path):
    model, weights = model_of(block, encoding, **settings)
    config, tensors = converted(model, weights, 3)
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, config, tensors))
    assert config["model_type"] == model_type
    assert (checkpoint.vocab, checkpoint.bos, checkpoint.eos) == (13, 12, 3)
    found = checkpoint_logits(checkpoint, IDS)
    np.testing.assert_allclose(found[:, :9], model_logits(model, weights, IDS), rtol=0, atol=2e-4)
    assert softmax(found, -1)[:, 9:].max() < 1 / 9


def test_a_tied_head_stays_tied_if_every_id_has_a_logit(tmp_path):
    model, weights = model_of(f"gpt2({SCALES})", "learned(max_position=64)", marker=1)
    config, tensors = converted(model, weights, 1)
    assert config["tie_word_embeddings"] and "lm_head.weight" not in tensors
    found = checkpoint_logits(open_checkpoint(write_checkpoint(tmp_path, config, tensors)), IDS)
    np.testing.assert_allclose(found, model_logits(model, weights, IDS), rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "qwen2"])
def test_a_checkpoint_is_written_back_as_it_was(name, tmp_path):
    """Qwen2 is written as a Llama, which has one more bias."""
    read = open_checkpoint(write_checkpoint(tmp_path / "read", VARIANTS[name]))
    shape = read.architecture
    model = build_model(shape.model, shape.encoding, read.vocab, read.vocab)
    model = dataclasses.replace(model, marker=read.bos, train_tokens=read.original_length + 1)
    config, tensors = converted(model, read.weights(), read.eos)
    written = open_checkpoint(write_checkpoint(tmp_path / "written", config, tensors))
    assert (written.settings, written.original_length) == (read.settings, read.original_length)
    np.testing.assert_equal(tensors, load_file(tmp_path / "read/model.safetensors"))


def test_a_share_of_the_head_survives_the_librarys_rounding():
    settings = ModelSettings(kind="decoder", width=44, heads=1)
    family = FAMILIES["gpt_neox"]
    assert int(44 * (30 / 44)) == 29
    config = positions_of(parse_encoding("rope(rotary_width=30)"), settings.dims).config(family, 44)
    assert int(44 * config["rotary_pct"]) == 30


@pytest.mark.parametrize(
    ("block", "encoding", "settings", "named"),
    [
        ("study", "rope", {}, "norm_at='post', head_bias=True"),
        ("llama", "rope", {"norm": "both"}, "norm_at='both'"),
        ("t5", "rope", {}, "mlp='relu'"),
        ("llama(parallel=True)", "rope", {}, "parallel=True"),
        ("llama(delta_layers=[0])", "rope", {}, "delta_layers=(0,)"),
        ("neox(qk_norm=True)", "rope", {}, "qk_norm=True"),
        ("neox", "rope", {"kv_heads": 2}, "shared keys"),
        ("neox", "rope", {"head_width": 4}, "a head width of its own"),
        ("llama", "learned", {}, "a learned table"),
        ("llama", "rope(rotary_width=4)+linear", {}, "rope on a part of each head"),
        ("llama", "rope", {"prefix_lm": True}, "not a causal decoder"),
        ("llama", "rope", {"kind": "encoder"}, "not a causal decoder"),
        *[
            ("gpt2", encoding, {}, f"the encoding {encoding}")
            for encoding in [
                *("none", "alibi", "alibi+rope", "randomized+rope", "rope(layers=(0,))"),
                *("rope+rerope", "rope+entropy_abf", "learned(beyond='clamp')", "learned+rope"),
            ]
        ],
    ],
)
def test_what_the_library_lacks_is_named(block, encoding, settings, named):
    shape = ModelSettings(**{"kind": "decoder", "width": 32, "heads": 4} | settings, block=block)
    with pytest.raises(UsageError, match=re.escape(named)):
        converted(build_model(shape, parse_encoding(encoding), 12, 9), {}, None)
