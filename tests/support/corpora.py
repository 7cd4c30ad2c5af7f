"""Small corpora and tokenizers, and what a task makes of them."""

import json

import numpy as np
from pictures import write

STREAMS = ("train", "validation", "test")
_WORDS = ["the", "then", "cat", "sat.", "naïve", "θάλασσα", "中文", "🙂", "on", "mats!", "\n"]


def prose(words, seed=0):
    chosen = np.random.default_rng(seed).choice(_WORDS, words)
    return f"No. {seed} {' '.join(chosen)} end."


def json_lines(documents, field="text"):
    records = (json.dumps({"id": 1, field: text}, ensure_ascii=False) for text in documents)
    return "".join(f"{record}\n" for record in records)


def documents(task, stream):
    tokens = task.tokens(stream)
    parts = np.split(tokens, np.flatnonzero(tokens == task.boundary))
    return [task.decode(part[part != task.boundary]) for part in parts]


def contents(task):
    return task.fingerprint, [task.tokens(stream).tolist() for stream in STREAMS]


def tokenizer(model, special, **parts):
    """In the first format of tokenizer.json, which most published ones have."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        flags | {"id": len(model["vocab"]) + n, "content": text, "special": text == special}
        for n, text in enumerate([special, "θάλασσα"])
    ]
    return {"version": "1.0", "added_tokens": added, "model": model} | parts


def bpe(alphabet, merges, **options):
    vocab = {token: n for n, token in enumerate([*alphabet, *map("".join, merges)])}
    return {"type": "BPE", "vocab": vocab, "merges": merges} | options


_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_SPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
BPE = tokenizer(
    bpe(
        map(chr, [*_PRINTABLE, *range(256, 324)]), [["t", "h"], ["Ġ", "th"], ["Ã", "¯"], ["t", "."]]
    ),
    "<end>",
    pre_tokenizer=_BYTE_LEVEL,
    decoder=_BYTE_LEVEL,
)
SENTENCEPIECE = tokenizer(
    bpe([*(f"<0x{n:02X}>" for n in range(256)), *"▁thï"], [["▁", "t"]], byte_fallback=True),
    "<end>",
    pre_tokenizer=_SPACE,
    decoder={
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ],
    },
)


def saved(folder, parts, name="tokenizer.json"):
    write(folder, {name: json.dumps(parts).encode()})
    return str(folder / name)
