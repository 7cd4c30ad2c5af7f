"""Tiny checkpoints in the transformers library's format, with weights drawn from their names."""

import dataclasses
import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from pe_research.core import Context, make_key
from pe_research.encodings import parse_encoding
from pe_research.models import ModelSettings, build_model
from pe_research.pretrained.architecture import read_architecture
from pe_research.pretrained.tensors import links
from pe_research.runs.config import section
from pe_research.training.data import unpadded_example

_IDS = {"vocab_size": 23, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_SIZES = _IDS | {
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
}
LLAMA = _SIZES | {"model_type": "llama"}
NEOX = _SIZES | {"model_type": "gpt_neox", "num_attention_heads": 2}
GPT2 = _IDS | {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 48}
_GROUPED = LLAMA | {"num_key_value_heads": 2}
_LONG = LLAMA | {"max_position_embeddings": 128, "head_dim": 16}
_ORIGINAL = {"original_max_position_embeddings": 32, "factor": 4.0}

VARIANTS = {
    "llama": LLAMA,
    "llama_grouped_tied": _GROUPED
    | {"head_dim": 12, "tie_word_embeddings": True, "rope_theta": 50, "rms_norm_eps": 0.1},
    "llama_biases_geglu": _GROUPED
    | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "llama_linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "llama_dynamic": LLAMA
    | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}},
    "llama_yarn": _LONG | {"rope_scaling": {"rope_type": "yarn", **_ORIGINAL}},
    "llama_yarn_betas": _LONG
    | {"rope_scaling": {"type": "yarn", "factor": 3.0, "beta_fast": 4.0, "beta_slow": 0.5}},
    "llama_llama3": _LONG
    | {
        "rope_theta": 200.0,
        "rope_scaling": _ORIGINAL
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": _GROUPED | {"model_type": "mistral", "sliding_window": None},
    "qwen2": _GROUPED | {"model_type": "qwen2", "sliding_window": 4},
    "qwen3": _GROUPED | {"model_type": "qwen3", "head_dim": 12},
    "phi3": _GROUPED | {"model_type": "phi3", "partial_rotary_factor": 0.5},
    "neox": NEOX,
    "neox_serial_tied": NEOX
    | {"use_parallel_residual": False, "tie_word_embeddings": True, "attention_bias": False}
    | {"hidden_act": "relu2", "rotary_pct": 1.0, "rotary_emb_base": 50, "layer_norm_eps": 0.1},
    "neox_partial_yarn": NEOX
    | {"max_position_embeddings": 128, "hidden_act": "gelu_fast"}
    | {"rope_parameters": {"rope_type": "yarn", "partial_rotary_factor": 0.5, **_ORIGINAL}},
    "neox_partial_dynamic": NEOX
    | {"rotary_pct": 0.5, "rope_scaling": {"type": "dynamic", "factor": 1.0}},
    "gpt2": GPT2,
    "gpt2_untied_relu": GPT2
    | {"tie_word_embeddings": False, "activation_function": "relu", "n_inner": 20},
}


def drawn(name, shape):
    """Large enough for attention to be far from uniform. Norms start near 1."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    is_gain = len(shape) == 1 and not name.endswith("bias")
    return (is_gain + 0.3 * values).astype(np.float32)


def tensors_for(config):
    return {link.name: drawn(link.name, link.shape) for link in links(read_architecture(config))}


def write_checkpoint(folder, config, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or tensors_for(config), folder / "model.safetensors")
    return folder


def model_logits(model, weights, ids):
    """For each of `ids`, the logits of the token that follows it."""

    @jax.jit
    def logits(weights):
        example = unpadded_example(jnp.array([*ids, 0]), 1, {})
        ctx = Context.of(example, model.dims, key=make_key(0), example_key=make_key(1))
        return model.logits(weights, example, ctx, len(ids))

    return np.asarray(logits(weights))


def checkpoint_logits(checkpoint, ids):
    settings = ModelSettings(**section(checkpoint.settings, "model"), dropout=0.0)
    encoding = parse_encoding(checkpoint.settings["encoding"])
    model = build_model(settings, encoding, checkpoint.vocab, checkpoint.vocab)
    model = dataclasses.replace(model, marker=0, train_tokens=checkpoint.original_length + 1)
    return model_logits(model, checkpoint.weights(), ids)
