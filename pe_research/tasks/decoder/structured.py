"""Small tasks of our own for encodings that need documents, segments or a requested length."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from pe_research.core.options import Size, Within
from pe_research.core.random import derive
from pe_research.tasks.chomsky.tokens import uniform_tokens
from pe_research.tasks.decoder.base import SymbolTask
from pe_research.tasks.decoder.layout import DIGITS, Symbols, asking, letters
from pe_research.tasks.task import Length, Problem

FILLER = 10  # The closing token is the next id.


@dataclasses.dataclass(frozen=True)
class PackedReverse(SymbolTask):
    """Reverse each of several strings that are packed into one sequence.

    The prompt is an anchor token. Each document is n given letters, a given `>`, and the letters
    backwards. The tag "document" is 0 before the first one, and then counts them from 1.
    """

    documents: Symbols = 3
    alphabet: Symbols = 8

    name = "packed_reverse"
    metric = "exact_match"
    family = "structured"
    example = "^ -> (a b >) b a (c a >) a c (d e >) e d"
    tag_names = ("document",)

    @property
    def symbols(self) -> tuple[str, ...]:
        return (*letters(self.alphabet), ">", "^")

    @property
    def chance(self) -> float:
        return 1 / self.alphabet

    def prompt_size(self, n: Length) -> Length:
        return n * 0 + 1

    def answer_size(self, n: Length) -> Length:
        return self.documents * (2 * n + 1)

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Problem:
        strings = uniform_tokens(key, self.alphabet, self.documents * capacity)
        document, slot = jnp.divmod(jnp.arange(self.answer_size(capacity)), 2 * n + 1)
        tokens = strings.take(document * n + n - jnp.abs(slot - n), mode="clip")
        answer = jnp.where(slot == n, self.alphabet, tokens)
        return asking(jnp.array([self.alphabet + 1]), answer, asked=slot > n)

    def position_count(self, n: Length) -> Length:
        return n + 2

    def answer_positions(
        self, prompt: Int[Array, "prompt"], n: Int[Array, ""], index: Int[Array, "R"]
    ) -> Int[Array, "R"]:
        return 1 + n - jnp.abs(index % (2 * n + 1) - n)

    def plain_tags(
        self,
        prompt: Int[Array, "prompt"],
        n: Int[Array, ""],
        index: Int[Array, "T"],
        answer_start: Int[Array, ""],
    ) -> dict[str, Int[Array, "T"]]:
        return {"document": jnp.clip(1 + (index - answer_start) // (2 * n + 1), 0, self.documents)}


@dataclasses.dataclass(frozen=True)
class RequestedLength(SymbolTask):
    """Write as many fillers as the prompt asks for, and then stop.

    The count is n, and is written in `digits` decimal digits. The tag "remaining"
    is the number of slots, hints included, from each slot to the closing `.`, and 0 after it.
    """

    digits: Annotated[int, Within(lambda n: 1 <= n <= 9, "from 1 to 9")] = 3

    name = "requested_length"
    metric = "exact_match"
    family = "structured"
    example = "0 0 3 -> x x x ."
    symbols = (*DIGITS, "x", ".")
    tag_names = ("remaining",)
    chance = 0.995  # The mean over n from 41 to 500. It tends to 1.

    def check(self, longest: int) -> None:
        super().check(longest)
        self.require("digits", len(str(longest)), longest)

    def prompt_size(self, n: Length) -> Length:
        return n * 0 + self.digits

    def answer_size(self, n: Length) -> Length:
        return n + 1

    def powers(self) -> Int[Array, "digits"]:
        return jnp.array([10**k for k in reversed(range(self.digits))])

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Problem:
        index = jnp.arange(capacity + 1)
        answer, is_real = FILLER + (index >= n).astype(jnp.int32), index <= n
        prompt = n // self.powers() % 10
        return Problem(prompt, answer, is_real, is_real, given=jnp.zeros_like(is_real))

    def tags(
        self,
        prompt: Int[Array, "prompt"],
        n: Int[Array, ""],
        index: Int[Array, "T"],
        answer_start: Int[Array, ""],
    ) -> dict[str, Int[Array, "T"]]:
        return {"remaining": jnp.maximum(answer_start + self.stride * (n + 1) - 1 - index, 0)}


@dataclasses.dataclass(frozen=True)
class SegmentReverse(SymbolTask):
    """Reverse each segment of a string, and leave the segments in their order.

    A segment is 1 to `longest_segment` letters and then `|`. After n tokens a last `|` cuts the
    string off, which may leave the last segment empty. Only letters are scored. The tag
    "separator" is the id of `|`, on every slot.
    """

    alphabet: Symbols = 8
    longest_segment: Size = 5

    name = "segment_reverse"
    metric = "exact_match"
    family = "structured"
    example = "a b c | d e | -> c b a | e d |"
    tag_names = ("separator",)

    @property
    def symbols(self) -> tuple[str, ...]:
        return (*letters(self.alphabet), "|")

    @property
    def chance(self) -> float:
        return 1 / self.alphabet

    def prompt_size(self, n: Length) -> Length:
        return n + 1

    def answer_size(self, n: Length) -> Length:
        return n + 1

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Problem:
        index = jnp.arange(capacity + 1)
        sizes = 2 + uniform_tokens(derive(key, "sizes"), self.longest_segment, capacity)
        ends = jnp.cumsum(jnp.minimum(sizes, capacity + 2)) - 1
        is_end = (index >= n).at[ends].set(True, mode="drop")
        tokens = uniform_tokens(derive(key, "letters"), self.alphabet, capacity + 1)
        prompt = jnp.where(is_end, self.alphabet, tokens)
        return asking(prompt, prompt[self.answer_positions(prompt, n, index)])._replace(
            scored=~is_end
        )

    def position_count(self, n: Length) -> Length:
        return n + 1

    def answer_positions(
        self, prompt: Int[Array, "prompt"], n: Int[Array, ""], index: Int[Array, "R"]
    ) -> Int[Array, "R"]:
        is_end = prompt == self.alphabet
        before = jax.lax.cummax(jnp.where(is_end, index, -1))
        after = jax.lax.cummin(jnp.where(is_end, index, len(index)), reverse=True)
        return before + after - index

    def plain_tags(
        self,
        prompt: Int[Array, "prompt"],
        n: Int[Array, ""],
        index: Int[Array, "T"],
        answer_start: Int[Array, ""],
    ) -> dict[str, Int[Array, "T"]]:
        return {"separator": jnp.full_like(index, self.alphabet)}
