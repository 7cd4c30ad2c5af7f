"""The contract of a task for language models: three streams of tokens, read on the host."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pe_research.tasks.task import Length, Stream, Task

# The bigram model reads no more than this, so that a huge corpus costs no time.
_BIGRAM_TOKENS = 2**22

Ids = Int[np.ndarray, "*N"]


@dataclasses.dataclass(frozen=True)
class TextTask(Task):
    """Predict each token of a window from those before it in the window.

    A window of length n is an answer of n tokens to an empty prompt. The id `boundary`, by default
    the last, stands between documents.
    """

    family = "text"
    metric = "bits_per_byte"
    models = ("decoder",)

    if TYPE_CHECKING:

        @property
        def token_bytes(self) -> Int[np.ndarray, "vocab"]:
            """The bytes of text that each id stands for. The boundary counts as one."""

        @property
        def ends_sentence(self) -> Bool[np.ndarray, "vocab"]: ...

    def tokens(self, stream: Stream) -> Int[np.ndarray, "N"]:
        """A whole stream, which may be mapped from a file."""
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        raise NotImplementedError

    def decode(self, tokens: Sequence[int]) -> str:
        raise NotImplementedError

    @classmethod
    def declaration_fault(cls) -> str:
        if missing := [name for name in ("token_bytes", "ends_sentence") if not hasattr(cls, name)]:
            return f"it must set {' and '.join(missing)}"
        return "it must define `tokens`" if cls.tokens is TextTask.tokens else ""

    @property
    def input_vocab(self) -> int:
        return len(self.token_bytes)

    @property
    def output_vocab(self) -> int:
        return self.input_vocab

    @property
    def boundary(self) -> int:
        return self.input_vocab - 1

    @property
    def marker(self) -> int | None:
        """The id of the start marker, if the vocabulary has one. Otherwise the model adds one."""
        return None

    @property
    def has_start_marker(self) -> bool:
        """If not, the token before a window in the text takes the marker's slot."""
        return True

    @property
    def tag_names(self) -> tuple[str, ...]:
        return ("document", "separator")

    def prompt_length(self, n: Length) -> Length:
        return n * 0

    def answer_length(self, n: Length) -> Length:
        return n

    def sentence_ends(self, tokens: Int[Array, "T"]) -> Bool[Array, "T"]:
        """Which tokens end a sentence, given those before them."""
        return jnp.asarray(np.append(self.ends_sentence, False))[tokens]

    def tags_of(self, tokens: Int[Array, "T"]) -> dict[str, Int[Array, "T"]]:
        """Tags for a start marker and a window. A slot's depend on no later token.

        A marker is document 0, and a boundary opens the next one. `separator` holds the token's
        own id where that ends a sentence.
        """
        index = jnp.arange(len(tokens))
        opens = (tokens == self.boundary) & (index > 0) | (index == int(self.has_start_marker))
        ends = self.sentence_ends(tokens) | (tokens == self.boundary)
        return {
            "document": jnp.cumsum(opens),
            "separator": jnp.where(ends, tokens, -1),
        }

    @property
    def chance(self) -> float:
        """The bits per byte of `bigram` on the test stream. NaN with no training text."""
        test = self.tokens("test")[-_BIGRAM_TOKENS:]
        nats = self.bigram(test[:-1], test[1:]).sum()
        return float(nats / np.log(2) / self.token_bytes[test[1:]].sum())

    @functools.cached_property
    def bigram(self) -> Callable[[Ids, Ids], Float[np.ndarray, "*N"]]:
        """A Witten-Bell bigram model's loss on tokens, given the one before each."""
        vocab = self.input_vocab
        train = np.asarray(self.tokens("train")[-_BIGRAM_TOKENS:], np.int64)
        if len(train) < 2:
            return lambda before, after: np.full(np.shape(after), np.nan)
        unigram = (np.bincount(train, minlength=vocab) + 1) / (len(train) + vocab)
        pairs, counts = np.unique(train[:-1] * vocab + train[1:], return_counts=True)
        seen = np.bincount(train[:-1], minlength=vocab)
        kinds = np.maximum(np.bincount(pairs // vocab, minlength=vocab), 1)

        def nats(before: Ids, after: Ids) -> Float[np.ndarray, "*N"]:
            pair = np.asarray(before, np.int64) * vocab + after
            found = np.minimum(np.searchsorted(pairs, pair), len(pairs) - 1)
            count = np.where(pairs[found] == pair, counts[found], 0)
            return -np.log((count + kinds[before] * unigram[after]) / (seen + kinds)[before])

        return nats
