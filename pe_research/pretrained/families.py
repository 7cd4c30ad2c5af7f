"""How the transformers library names each architecture's settings and tensors.

These tables serve both reading and writing. The defaults are that library's, for absent keys.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

# For each of our MLPs, the library's names for its activation. The first is the one we write.
_TANH = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
_PLAIN = {
    "relu": ("relu",),
    "relu2": ("relu2",),
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": _TANH,
}
_GATED = {"swiglu": ("silu", "swish"), "geglu": _TANH}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    block: str
    # For each size or option of ours, the key in config.json and its default.
    keys: Mapping[str, tuple[str, Any]]
    mlps: Mapping[str, tuple[str, ...]]
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Options with no key.
    # Keys that we support at one value only: that value, and the default.
    required: Mapping[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    rope_types: tuple[str, ...] = ("default", "linear", "dynamic", "yarn", "llama3")
    base_key: str = "rope_theta"
    share_key: tuple[str, float] | None = None  # If rope may cover only a part of each head.

    prefix: str  # Of every tensor but the head. Checkpoints of the bare model lack it.
    modules: Mapping[str, str]  # Outside the layers, with our name for each.
    head: tuple[str, ...] = ("lm_head",)
    layer: str = "layers"
    layer_modules: Mapping[str, str]  # One of theirs may hold several of ours, side by side.
    fused_by_head: bool = False  # Whether q, k and v alternate from head to head.
    inputs_first: bool = False  # Whether a layer's matrices are (inputs, outputs), as ours are.


def _keys(vocab: int, width: int, hidden: int, layers: int, heads: int, length: int) -> Any:
    return {
        "vocab": ("vocab_size", vocab),
        "width": ("hidden_size", width),
        "hidden": ("intermediate_size", hidden),
        "layers": ("num_hidden_layers", layers),
        "heads": ("num_attention_heads", heads),
        "length": ("max_position_embeddings", length),
        "tied": ("tie_word_embeddings", False),
    }


def _llama_keys(
    vocab: int, hidden: int, length: int, kv_heads: int | None, bos: int | None, eos: int | None
) -> dict[str, tuple[str, Any]]:
    return _keys(vocab, 4096, hidden, 32, 32, length) | {
        "kv_heads": ("num_key_value_heads", kv_heads),
        "head_width": ("head_dim", None),
        "mlp": ("hidden_act", "silu"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "bos": ("bos_token_id", bos),
        "eos": ("eos_token_id", eos),
    }


def _attention_bias(default: bool) -> dict[str, tuple[str, Any]]:
    return dict.fromkeys(("qkv_bias", "out_bias"), ("attention_bias", default))


_LLAMA_SHARED = {
    "input_layernorm": "norm1",
    "self_attn.o_proj": "out",
    "post_attention_layernorm": "norm2",
    "mlp.down_proj": "mlp_out",
}
_LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    block="llama",
    keys=_llama_keys(32000, 11008, 2048, None, 1, 2)
    | _attention_bias(False)
    | {"mlp_bias": ("mlp_bias", False)},
    mlps=_GATED,
    prefix="model.",
    modules={"embed_tokens": "embedding", "norm": "final_norm"},
    layer_modules=_LLAMA_SHARED
    | {
        "self_attn.q_proj": "query",
        "self_attn.k_proj": "key",
        "self_attn.v_proj": "value",
        "mlp.gate_proj": "mlp_gate",
        "mlp.up_proj": "mlp_in",
    },
)
_MISTRAL = dataclasses.replace(
    _LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    keys=_llama_keys(32000, 14336, 131072, 8, 1, 2),
    required={"sliding_window": (None, 4096)},
)
_QWEN2 = dataclasses.replace(
    _LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    keys=_llama_keys(151936, 22016, 32768, 32, None, None),
    fixed={"qkv_bias": True},
    required={"use_sliding_window": (False, False)},
)
_QWEN3 = dataclasses.replace(
    _QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    keys={**_QWEN2.keys, **_attention_bias(False), "head_width": ("head_dim", 128)},
    fixed={"qk_norm": True},
    layer_modules={
        **_LLAMA.layer_modules,
        "self_attn.q_norm": "q_norm",
        "self_attn.k_norm": "k_norm",
    },
)
# Llama's own class cannot rotate only a part of each head, and this one can.
_PHI3 = dataclasses.replace(
    _LLAMA,
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    keys=_llama_keys(32064, 8192, 4096, None, 1, 32000)
    | {"width": ("hidden_size", 3072), "norm_eps": ("rms_norm_eps", 1e-5)},
    required={"sliding_window": (None, None)},
    rope_types=("default",),
    share_key=("partial_rotary_factor", 1.0),
    layer_modules=_LLAMA_SHARED
    | {"self_attn.qkv_proj": "query key value", "mlp.gate_up_proj": "mlp_gate mlp_in"},
)
_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    block="neox",
    keys=_keys(50432, 6144, 24576, 44, 64, 2048)
    | _attention_bias(True)
    | {
        "mlp": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "parallel": ("use_parallel_residual", True),
        "bos": ("bos_token_id", 0),
        "eos": ("eos_token_id", 2),
    },
    mlps=_PLAIN,
    required={"head_dim": (None, None)},
    base_key="rotary_emb_base",
    share_key=("rotary_pct", 0.25),
    prefix="gpt_neox.",
    modules={"embed_in": "embedding", "final_layer_norm": "final_norm"},
    head=("embed_out", "lm_head"),
    layer_modules={
        "input_layernorm": "norm1",
        "attention.query_key_value": "query key value",
        "attention.dense": "out",
        "post_attention_layernorm": "norm2",
        "mlp.dense_h_to_4h": "mlp_in",
        "mlp.dense_4h_to_h": "mlp_out",
    },
    fused_by_head=True,
)
_GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    block="gpt2",
    keys={
        "vocab": ("vocab_size", 50257),
        "width": ("n_embd", 768),
        "hidden": ("n_inner", None),
        "layers": ("n_layer", 12),
        "heads": ("n_head", 12),
        "length": ("n_positions", 1024),
        "tied": ("tie_word_embeddings", True),
        "mlp": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "bos": ("bos_token_id", 50256),
        "eos": ("eos_token_id", 50256),
    },
    mlps=_PLAIN,
    required={
        "scale_attn_weights": (True, True),
        "scale_attn_by_inverse_layer_idx": (False, False),
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    rope_types=(),
    prefix="transformer.",
    modules={"wte": "embedding", "wpe": "positions", "ln_f": "final_norm"},
    layer="h",
    layer_modules={
        "ln_1": "norm1",
        "attn.c_attn": "query key value",
        "attn.c_proj": "out",
        "ln_2": "norm2",
        "mlp.c_fc": "mlp_in",
        "mlp.c_proj": "mlp_out",
    },
    inputs_first=True,
)

# A model is written as the first of these that can hold it. So none is written as qwen2, for
# which the library would put Qwen's tokenizer in place of the folder's.
FAMILIES = {f.model_type: f for f in (_LLAMA, _MISTRAL, _QWEN2, _QWEN3, _PHI3, _NEOX, _GPT2)}
