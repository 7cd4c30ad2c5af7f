"""Small tasks of our own for encodings that need documents, segments or a requested length."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from pe_research.core.options import Size, Within
from pe_research.core.random import derive
from pe_research.tasks.chomsky.tokens import uniform_tokens
from pe_research.tasks.decoder.base import LetterTask, Posed, Slots, SymbolTask
from pe_research.tasks.decoder.layout import DIGITS, Symbols
from pe_research.tasks.task import Length

FILLER = 10  # The closing token is the next id.


@dataclasses.dataclass(frozen=True)
class PackedReverse(LetterTask):
    """Reverse each of several strings that are packed into one sequence.

    The prompt is an anchor token. Each document is n given letters, a given `>`, and the letters
    backwards. The tag "document" is 0 before the first one, and then counts them from 1.
    """

    documents: Symbols = 3

    name = "packed_reverse"
    family = "structured"
    example = "^ -> (a b >) b a (c a >) a c (d e >) e d"
    tag_names = ("document",)
    marks = (">", "^")

    def prompt_size(self, n: Length) -> Length:
        return n * 0 + 1

    def answer_size(self, n: Length) -> Length:
        return self.documents * (2 * n + 1)

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Posed:
        strings = uniform_tokens(key, self.alphabet, self.documents * capacity)
        document, slot = jnp.divmod(jnp.arange(self.answer_size(capacity)), 2 * n + 1)
        source = n - jnp.abs(slot - n)
        tokens = strings.take(document * n + source, mode="clip")
        anchor, answer = jnp.array([self.alphabet + 1]), jnp.where(slot == n, self.alphabet, tokens)
        return Posed(anchor, answer, asked=slot > n, answer_positions=1 + source)

    def position_count(self, n: Length) -> Length:
        return n + 2

    def plain_tags(self, slots: Slots) -> dict[str, Int[Array, "T"]]:
        document = 1 + (slots.indices - slots.answer_start) // (2 * slots.n + 1)
        return {"document": jnp.clip(document, 0, self.documents)}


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

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Posed:
        index = jnp.arange(capacity + 1)
        answer = FILLER + (index >= n).astype(jnp.int32)
        powers = jnp.array([10**k for k in reversed(range(self.digits))])
        return Posed(n // powers % 10, answer, trained=index <= n)

    def tags(
        self,
        prompt: Int[Array, "prompt"],
        n: Int[Array, ""],
        index: Int[Array, "T"],
        answer_start: Int[Array, ""],
    ) -> dict[str, Int[Array, "T"]]:
        return {"remaining": jnp.maximum(answer_start + self.stride * (n + 1) - 1 - index, 0)}


@dataclasses.dataclass(frozen=True)
class SegmentReverse(LetterTask):
    """Reverse each segment of a string, and leave the segments in their order.

    A segment is 1 to `longest_segment` letters and then `|`. After n tokens a last `|` cuts the
    string off, which may leave the last segment empty. Only letters are scored. The tag
    "separator" is the id of `|`, on every slot.
    """

    longest_segment: Size = 5

    name = "segment_reverse"
    family = "structured"
    example = "a b c | d e | -> c b a | e d |"
    tag_names = ("separator",)
    marks = ("|",)

    def prompt_size(self, n: Length) -> Length:
        return n + 1

    def answer_size(self, n: Length) -> Length:
        return n + 1

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Posed:
        index = jnp.arange(capacity + 1)
        sizes = 2 + uniform_tokens(derive(key, "sizes"), self.longest_segment, capacity)
        ends = jnp.cumsum(jnp.minimum(sizes, capacity + 2)) - 1
        is_end = (index >= n).at[ends].set(True, mode="drop")
        tokens = uniform_tokens(derive(key, "letters"), self.alphabet, capacity + 1)
        prompt = jnp.where(is_end, self.alphabet, tokens)
        before = jax.lax.cummax(jnp.where(is_end, index, -1))
        after = jax.lax.cummin(jnp.where(is_end, index, len(index)), reverse=True)
        source = before + after - index
        return Posed(prompt, prompt[source], scored=~is_end, answer_positions=source)

    def position_count(self, n: Length) -> Length:
        return n + 1

    def plain_tags(self, slots: Slots) -> dict[str, Int[Array, "T"]]:
        return {"separator": jnp.full_like(slots.indices, self.alphabet)}
