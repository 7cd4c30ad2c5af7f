"""A token for each character that a corpus has, as in char-rnn and nanoGPT."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from pe_research.core.caching import cache_folder, digest
from pe_research.errors import UsageError
from pe_research.tasks.data.preparing import fill_once
from pe_research.tasks.text.reading import tidied
from pe_research.tasks.text.sentences import ENDS_SENTENCE, token_tails
from pe_research.tasks.text.sources import Source

CHARACTERS = "characters"  # As a task's `tokenizer`.


class Characters:
    """Ids follow the code points, and the boundary comes last."""

    marker, wants_marker = None, True

    def __init__(self, alphabet: str) -> None:
        self.alphabet = alphabet
        self._codes, self.boundary = _code_points(alphabet), len(alphabet)
        self.stamp = self.identity = digest([CHARACTERS, alphabet])
        spellings = [*map(str.encode, alphabet), b"\0"]
        self.sizes, self.tails = np.array(list(map(len, spellings))), token_tails(spellings)
        self.ends_sentence = np.array([bool(ENDS_SENTENCE.search(c)) for c in alphabet + "\0"])

    def encode(self, text: str) -> Int[np.ndarray, "n"]:
        if unknown := set(text) - set(self.alphabet):
            raise UsageError(f"The corpus has no {min(unknown)!r}, so no token does. Remove it.")
        return np.searchsorted(self._codes, _code_points(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)


def _code_points(text: str) -> Int[np.ndarray, "n"]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def alphabet_of(source: Source) -> str:
    def fill(folder: Path) -> None:
        found: set[str] = set()
        for _, document in source.documents:
            for piece in tidied(document):
                found.update(piece.decode())
        (folder / CHARACTERS).write_bytes("".join(sorted(found)).encode())

    place = cache_folder("text") / digest([CHARACTERS, source.stamp])
    folder = fill_once(place, fill, lambda old: (old / CHARACTERS).is_file())
    return (folder / CHARACTERS).read_bytes().decode()
