"""The files from which the transformers library makes a model's tokenizer."""

import json
from pathlib import Path
from typing import Any

from pe_research.errors import UsageError
from pe_research.pretrained.files import TOKENIZER, library

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_SPECIAL = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
# Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def tokenizer_files(
    source: Path | str, start: int, end: int, has_start_marker: bool
) -> dict[str, Any]:
    """JSON by file name. Ids that the tokenizer lacks are added.

    `source` is its file, or the characters that are its tokens, or empty for bytes.
    """
    if isinstance(source, Path):
        parts = json.loads(source.read_text("utf-8-sig"))
    else:
        parts = _of_characters(source) if source else _of_bytes()
    parts |= {"truncation": None, "padding": None, "post_processor": None}
    parts["model"].pop("dropout", None)
    # In order, since the library gives an added token the next id that is free.
    for number, name in sorted({start: "<|start|>", end: "<|boundary|>"}.items()):
        if _token(parts, number) is None:
            added = {"id": number, "content": name, "special": True, **_SPECIAL}
            parts["added_tokens"] = [*parts.get("added_tokens", []), added]
    first, last = _token(parts, start), _token(parts, end)
    if first is None or last is None:
        raise UsageError("its tokenizer has no room for the boundary and the start marker.")
    if has_start_marker:
        marker = {"SpecialToken": {"id": first, "type_id": 0}}
        a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        parts["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [marker, a],
            "pair": [marker, a, b],
            "special_tokens": {first: {"id": first, "ids": [start], "tokens": [first]}},
        }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": first,
        "eos_token": last,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {TOKENIZER: parts, "tokenizer_config.json": settings}


def _token(parts: dict[str, Any], number: int) -> str | None:
    return library("tokenizers").Tokenizer.from_str(json.dumps(parts)).compile().id_to_token(number)


def _of_characters(alphabet: str) -> dict[str, Any]:
    """Its unknown token is not among them, so another character is an error and is not dropped."""
    vocab = {character: number for number, character in enumerate(alphabet)}
    each = {"pattern": {"Regex": r"[\s\S]"}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "normalizer": None,
        "pre_tokenizer": {"type": "Split", **each},
        "decoder": {"type": "Fuse"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<|unknown|>"},
    }


def _of_bytes() -> dict[str, Any]:
    return {
        "version": "1.0",
        "normalizer": None,
        "pre_tokenizer": _BYTE_LEVEL | {"use_regex": False},
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": BYTE_OF, "merges": []},
    }
