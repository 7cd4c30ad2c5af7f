"""Small corpora, and what a task makes of them."""

import json

import numpy as np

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
