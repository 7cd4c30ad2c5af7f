"""One of our decoders as a config and tensors that give the same logits in the library."""

import inspect
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from pe_research.core.options import option_types
from pe_research.encodings.sequence.rope import Rope
from pe_research.errors import UsageError
from pe_research.models import Model, ModelSettings, Weights
from pe_research.models.answering import Decoder
from pe_research.models.block import Block, factor
from pe_research.models.blocks import known_blocks
from pe_research.models.transformer import Transformer
from pe_research.pretrained.architecture import read_architecture
from pe_research.pretrained.families import FAMILIES, Family
from pe_research.pretrained.positions import Positions, positions_of
from pe_research.pretrained.tensors import Place, links

Arrays = dict[Place, np.ndarray]

_FOR_TRAINING = (
    *("init", "init_std", "embedding_std"),
    *("input_dropout", "attention_dropout", "mlp_dropout"),
)
_FOLDED = ("attention_scale", "embedding_scale", "head_scale", "layer_scale")
# One that only the library's architecture has is filled with zeros.
_BIASES = ("norm_bias", "qkv_bias", "out_bias", "mlp_bias", "head_bias")


class Converted(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, np.ndarray]


def converted(model: Model, weights: Weights, end: int | None) -> Converted:
    """`end` is the id that ends a text. A `UsageError` has a clause that says what is lacking.

    The library has a logit for each row of the table. Those that our model lacks are the mean of
    the others, so that each has a probability below 1 / `model.output_vocab`.
    """
    _require_plain_decoder(model)
    settings, positions = model.settings, positions_of(model.encoding, model.dims)
    family = _family_for(settings, positions)
    arrays = _folded(model, weights)
    if positions.rope and positions.rope.layout == "interleaved":
        _to_half_layout(arrays, positions.rope, settings.dims.head_width)
    values = vars(settings.design) | {
        "vocab": len(arrays["embedding",]),
        "width": settings.width,
        "hidden": settings.hidden,
        "layers": settings.layers,
        "heads": settings.heads,
        "kv_heads": settings.kv_heads or settings.heads,
        "head_width": settings.dims.head_width,
        "length": positions.length,
        "mlp": family.mlps[settings.design.mlp][0],
        "tied": ("head", "kernel") not in arrays,
        "bos": model.blank,
        "eos": end,
    }
    config = _config(family, values) | positions.config(family, settings.dims.head_width)

    def take(place: Place, shape: tuple[int, ...]) -> np.ndarray:
        return arrays.pop(place, np.zeros(shape)) if place[-1] == "bias" else arrays.pop(place)

    tensors = {
        link.name: link.join([take(*part) for part in link.parts.items()])
        for link in links(read_architecture(config))
    }
    if arrays:
        raise UsageError(f"{family.model_type} has no place for {'/'.join(min(arrays))}.")
    return Converted(config, tensors)


def _require_plain_decoder(model: Model) -> None:
    settings, block = model.settings, model.settings.design
    if type(model) is not Decoder or model.module is not Transformer or settings.prefix_lm:
        raise UsageError("it is not a causal decoder of tokens.")
    for method, _ in inspect.getmembers(Block, inspect.isfunction):
        if not method.startswith("_") and method != "initializer" and block.overrides(method):
            raise UsageError(f"the block {block.name} has a `{method}` of its own.")


def _family_for(settings: ModelSettings, positions: Positions) -> Family:
    family = min(FAMILIES.values(), key=lambda each: len(_lacking(each, settings, positions)))
    if lacking := _lacking(family, settings, positions):
        raise UsageError(
            f"the nearest architecture there, {family.model_type}, does not have "
            f"{', '.join(lacking)}."
        )
    return family


def _lacking(family: Family, settings: ModelSettings, positions: Positions) -> list[str]:
    ours, theirs = settings.arranged, known_blocks()[family.block](**family.fixed)
    head_width, lacking = settings.dims.head_width, []
    for name in option_types(Block):
        value = getattr(ours, name)
        if name == "mlp":
            fits = value in family.mlps
        else:
            is_free = name in (*family.keys, *_FOR_TRAINING, *_FOLDED)
            fits = is_free or value == getattr(theirs, name) or (name in _BIASES and not value)
        lacking += [] if fits else [f"{name}={value!r}"]
    rope, has_rope = positions.rope, bool(family.rope_types)
    is_partial = rope and (rope.rotary_width or head_width) != head_width
    shares_keys = (settings.kv_heads or settings.heads) != settings.heads
    others = {
        "shared keys": shares_keys and "kv_heads" not in family.keys,
        "a head width of its own": head_width * settings.heads != settings.width
        and "head_width" not in family.keys,
        "a width that the heads do not divide": settings.width % settings.heads,
        "a learned table": not rope and has_rope,
        f"rope of the type {positions.kind}": rope and positions.kind not in family.rope_types,
        "rope on a part of each head": is_partial and has_rope and not family.share_key,
    }
    return lacking + [what for what, is_lacking in others.items() if is_lacking]


def _config(family: Family, values: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "dtype": "float32",
        "pad_token_id": None,
    }
    for name, (key, _) in family.keys.items():
        config[key] = config.get(key) or values[name]  # Two biases may share a key.
    required = family.required.items()
    return config | {key: value for key, (value, default) in required if value != default}


def _folded(model: Model, weights: Weights) -> Arrays:
    """The weights of a model with the usual scales, and a logit for each row of its table."""
    leaves = jax.tree.leaves_with_path(weights)
    arrays = {tuple(key.key for key in path): np.asarray(leaf) for path, leaf in leaves}
    block, dims = model.settings.design, model.dims

    def scale(module: Place, by: Any) -> None:
        for place in [place for place in arrays if place[: len(module)] == module]:
            arrays[place] = arrays[place] * by if np.any(by != 1) else arrays[place]

    gain, classes = block.token_gain(dims), model.output_vocab
    scale(("embedding",), gain)
    to_head = factor(block.head_scale, 1 / math.sqrt(dims.width))
    scale(("final_norm",), to_head / gain if block.tied else to_head)
    for layer in (f"block{n}" for n in range(dims.layers)):
        scale((layer, "q_norm" if block.qk_norm else "query"), dims.query_gain)
        for site, module in {"attention": "out", "mlp": "mlp_out"}.items():
            scale((layer, module), arrays.pop((layer, f"{site}_gain"), 1))
    if extra := len(arrays["embedding",]) - classes:
        head = arrays["embedding",][:classes].T if block.tied else arrays["head", "kernel"]
        arrays["head", "kernel"] = np.pad(head, [(0, 0), (0, extra)], "mean")
    return arrays


def _to_half_layout(arrays: Arrays, rope: Rope, head_width: int) -> None:
    """Reorders the channels of each head of q and of k alike, which changes no product."""
    width = rope.rotary_width or head_width
    order = np.r_[0:width:2, 1:width:2, width:head_width]
    for place, array in arrays.items():
        if {"query", "key", "q_norm", "k_norm"} & {*place}:
            by_head = array.reshape(*array.shape[:-1], -1, head_width)
            arrays[place] = by_head[..., order].reshape(array.shape)
