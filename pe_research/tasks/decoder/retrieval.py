"""Tasks that hide one fact at some depth of a long prompt."""

import dataclasses
from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from pe_research.core.options import Count, Within
from pe_research.core.random import derive
from pe_research.tasks.chomsky.tokens import one_token, uniform_between, uniform_tokens
from pe_research.tasks.decoder.base import Posed, Slots, SymbolTask
from pe_research.tasks.decoder.layout import DIGITS, Symbols, joined, letters, rows, shuffled
from pe_research.tasks.task import Length

KEY, QUESTION, FIRST_FILLER, PASSAGE = 10, 11, 12, 5


@dataclasses.dataclass(frozen=True)
class RetrievalTask(SymbolTask):
    """A task whose fact is at `depth`: 0 is first, 1 is next to the question, None is uniform."""

    depth: Annotated[float, Within(lambda x: 0 <= x <= 1, "from 0 to 1")] | None = None

    family = "retrieval"
    shift_axis, shift_option, shifts = "depth", "depth", (0.0, 0.25, 0.5, 0.75, 1.0)

    def position(self, key: PRNGKeyArray, last: Int[Array, ""]) -> Int[Array, ""]:
        """Where the fact goes, from 0 to `last`."""
        if self.depth is None:
            return uniform_between(derive(key, "depth"), 0, last)
        return jnp.floor(self.depth * last + 0.5).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Passkey(RetrievalTask):
    """Repeat a number that is hidden among n filler tokens.

    After Mohtashami and Jaggi (2023), with symbols for their English. The filler is a passage of
    five letters, repeated. The number is stated once, not twice, and always has `digits` digits.
    Its digits have the same index hints in the prompt and in the answer.
    """

    digits: Symbols = 5

    name = "passkey"
    metric = "exact_match"
    example = "a b c key 4 0 7 1 9 d e a ? -> 4 0 7 1 9"
    symbols = (*DIGITS, "key", "?", *letters(PASSAGE))
    chance = 0.1

    def prompt_size(self, n: Length) -> Length:
        return n + self.digits + 2

    def answer_size(self, n: Length) -> Length:
        return n * 0 + self.digits

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Posed:
        secret, at = uniform_tokens(derive(key, "digits"), 10, self.digits), self.position(key, n)
        before, after = (FIRST_FILLER + (k + jnp.arange(capacity)) % PASSAGE for k in (0, at))
        prompt = joined((before, at), KEY, (secret, self.digits), (after, n - at), QUESTION)
        source = at + 1 + jnp.arange(self.digits)
        return Posed(prompt[: self.prompt_size(capacity)], secret, answer_positions=source)

    def position_count(self, n: Length) -> Length:
        return self.prompt_size(n)


@dataclasses.dataclass(frozen=True)
class KeyValue(RetrievalTask):
    """Look a key up among n pairs, and look the value up in turn for each further hop.

    After Liu et al. (2023), "Lost in the Middle", with one of `names` tokens for each UUID. Keys
    are distinct, and the prompt ends with the one asked for; `depth` places its pair. With one
    hop the values are independent. With more they link all the keys in one random cycle, so that
    nothing marks the end of the chain; there are then n + `hops` pairs, so it cannot wrap round.

    The tag "item" numbers the pairs. With one hop, "relevance" is 1 on the one that is asked for.
    """

    hops: Count = 1
    names: Symbols = 512

    name = "key_value"
    example = "c f ; a d ; e b ; a -> d"

    @property
    def tag_names(self) -> tuple[str, ...]:
        return ("item", "relevance") if self.hops == 1 else ("item",)

    @property
    def symbols(self) -> tuple[str, ...]:
        return (*letters(self.names), ";")

    @property
    def chance(self) -> float:
        return 1 / self.names

    def check(self, longest: int) -> None:
        super().check(longest)
        self.require("names", self.pair_count(longest), longest)

    def pair_count(self, n: Length) -> Length:
        return n if self.hops == 1 else n + self.hops

    def prompt_size(self, n: Length) -> Length:
        return 3 * self.pair_count(n) + 1

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Posed:
        n, capacity = self.pair_count(n), self.pair_count(capacity)
        keys = jnp.resize(shuffled(derive(key, "keys"), self.names, self.names), (capacity,))
        position = self.position(key, n - 1)
        if self.hops == 1:
            values = uniform_tokens(derive(key, "values"), self.names, capacity)
            answer = values[position]
        else:
            rank = shuffled(derive(key, "cycle"), n, capacity)  # Each pair's rank in the cycle.
            in_order = jnp.zeros_like(keys).at[rank].set(keys)
            values, answer = in_order[(rank + 1) % n], in_order[(rank[position] + self.hops) % n]
        pairs = rows(keys, values, self.names).ravel()
        return Posed(joined((pairs, 3 * n), keys[position]), one_token(answer))

    def plain_tags(self, slots: Slots) -> dict[str, Int[Array, "T"]]:
        prompt, index, end = slots.prompt, slots.indices, 3 * self.pair_count(slots.n)
        is_asked = (index < end) & (prompt.take(index // 3 * 3, mode="clip") == prompt[end])
        return {"item": jnp.where(index < end, index // 3, -1), "relevance": is_asked.astype(int)}
