"""A checkpoint's config.json as our settings. Whatever would change the logits is refused."""

import dataclasses
from typing import Any

from pe_research.core import Count, Natural, UsageError
from pe_research.core.composition import Composed
from pe_research.core.options import convert
from pe_research.models import ModelSettings
from pe_research.models.blocks import known_blocks
from pe_research.pretrained.families import FAMILIES, Family
from pe_research.pretrained.positions import read_encoding

# Keys that change any architecture if they hold anything, with what they mean.
_CHANGING = {
    "auto_map": "it is defined by remote code, which is never run",
    "quantization_config": "it is quantized",
    "per_layer_config": "its layers differ from one another",
    "add_cross_attention": "it has cross-attention",
    "pruned_heads": "some heads are pruned",
    "transformers_weights": "it names a file of weights of its own",
}
_SIZES = ("vocab", "width", "hidden", "layers", "heads", "kv_heads", "head_width", "length")
_DERIVED = ("hidden", "kv_heads", "head_width")


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: Family
    model: ModelSettings
    encoding: Composed
    vocab: int
    length: int
    original_length: int  # Before any extension in `encoding`.
    bos: int | None
    eos: int | None


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Raises `UsageError` with a clause that says what is not supported."""
    family = _family(config)
    config = config | {
        key: config[alias] for alias, key in family.aliases.items() if alias in config
    }
    _refuse_changes(family, config)
    values = {name: config.get(key, default) for name, (key, default) in family.keys.items()}
    sizes = {name: values.pop(name, None) for name in _SIZES}
    for name, size in sizes.items():
        if size is not None or name not in _DERIVED:
            sizes[name] = convert(size, Count, family.keys[name][0])
    bos, eos = (_token(values.pop(name), name, sizes["vocab"]) for name in ("bos", "eos"))
    width, heads = sizes["width"], sizes["heads"]
    head_width = sizes["head_width"] or width // heads
    options = {**values, **family.fixed, "mlp": _mlp(family, values["mlp"])}
    model = ModelSettings(
        kind="decoder",
        block=known_blocks()[family.block](**options).spec,
        layers=sizes["layers"],
        width=width,
        heads=heads,
        kv_heads=None if sizes["kv_heads"] == heads else sizes["kv_heads"],
        head_width=None if head_width * heads == width else head_width,
        mlp_ratio=(sizes["hidden"] or 4 * width) / width,
    )
    encoding, original = read_encoding(family, config, head_width, sizes["length"])
    return Architecture(
        family, model, encoding, sizes["vocab"], sizes["length"], original, bos, eos
    )


def _family(config: dict[str, Any]) -> Family:
    if not (model_type := config.get("model_type")):
        raise UsageError("it has no model_type, so it is not in the transformers library's format.")
    if not (family := FAMILIES.get(str(model_type))):
        raise UsageError(
            f"its model_type {model_type!r} is not supported. Those that are supported are: "
            f"{', '.join(sorted(FAMILIES))}."
        )
    named = config.get("architectures") or [family.architecture]
    if str(named).lower() != str([family.architecture]).lower():
        raise UsageError(f"its architectures are {named}, and not {family.architecture}.")
    return family


def _refuse_changes(family: Family, config: dict[str, Any]) -> None:
    for key, meaning in _CHANGING.items():
        if config.get(key):
            raise UsageError(f"{meaning} ({key}).")
    for key, (value, default) in {**family.required, "is_causal": (True, True)}.items():
        if (given := config.get(key, default)) != value:
            raise UsageError(f"{key}={given!r} is not supported.")
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise UsageError("it has layer_types other than 'full_attention'.")


def _mlp(family: Family, activation: Any) -> str:
    for mlp, names in family.mlps.items():
        if activation in names:
            return mlp
    known = sorted(name for names in family.mlps.values() for name in names)
    raise UsageError(
        f"its activation {activation!r} is not supported. For {family.model_type}, those that "
        f"are supported are: {', '.join(known)}."
    )


def _token(given: Any, name: str, vocab: int) -> int | None:
    """The first of several ids. A config often keeps a default that its table does not have."""
    first = next(iter(given), None) if isinstance(given, list) else given
    number = convert(None if first == -1 else first, Natural | None, f"{name}_token_id")
    return number if number is not None and number < vocab else None
