"""What the decoder tasks share: a table of symbols, shifts, and the format with index hints."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from pe_research.core.options import Natural
from pe_research.core.random import derive
from pe_research.errors import UsageError
from pe_research.tasks.chomsky.tokens import uniform_between
from pe_research.tasks.decoder.layout import Symbols, letters, rows
from pe_research.tasks.task import Length, Problem, Task


class Posed(NamedTuple):
    """A problem before any hints are added. A flag may be one value for the whole answer."""

    prompt: Int[Array, "prompt"]
    answer: Int[Array, "R"]
    asked: Bool[Array, "R"] | bool = True  # The other tokens are given to the model.
    trained: Bool[Array, "R"] | bool = True  # Of those that are asked.
    scored: Bool[Array, "R"] | bool = True  # Of those that are trained.
    # For index hints, if positions do not just run on through prompt and answer.
    prompt_positions: Int[Array, "prompt"] | None = None
    answer_positions: Int[Array, "R"] | None = None

    def problem(self) -> Problem:
        asked = jnp.broadcast_to(self.asked, self.answer.shape)
        trained = asked & self.trained
        return Problem(self.prompt, self.answer, trained & self.scored, trained, given=~asked)


class Slots(NamedTuple):
    """The arguments of `Task.tags`, as they would be without hints."""

    prompt: Int[Array, "prompt"]
    n: Int[Array, ""]
    indices: Int[Array, "T"]
    answer_start: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class SymbolTask(Task):
    """A task written without index hints, which this class adds if `hints` is above 0.

    Index hints (Zhou et al. 2023, arXiv:2310.16028) put one of `hints` further symbols before
    every token: the symbol of the token's position, counted from a random start. Positions run on
    through prompt and answer unless the task aligns the two. A hint is given or trained as its
    token is, has its token's tags, and is never scored.
    """

    hints: Natural = 0

    shift_option: ClassVar[str] = ""  # The option that `shift_axis` varies.

    if TYPE_CHECKING:  # A class attribute, or a property.

        @property
        def symbols(self) -> tuple[str, ...]:
            """How each token id is written. The hints' ids follow these."""

    # What a task defines. None of these sees or counts hints.

    def prompt_size(self, n: Length) -> Length:
        return n

    def answer_size(self, n: Length) -> Length:
        return n * 0 + 1

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Posed:
        """A random problem, with `answer_size(capacity)` slots for its answer."""
        raise NotImplementedError

    def plain_tags(self, slots: Slots) -> dict[str, Int[Array, "T"]]:
        return {}

    def position_count(self, n: Length) -> Length:
        """One more than the highest position."""
        return self.prompt_size(n) + self.answer_size(n)

    # The task contract, with hints.

    @property
    def stride(self) -> int:
        """Slots for each token and its hint, if it has one."""
        return 2 if self.hints else 1

    @property
    def input_vocab(self) -> int:
        return len(self.symbols) + self.hints

    @property
    def output_vocab(self) -> int:
        return self.input_vocab

    def prompt_length(self, n: Length) -> Length:
        return self.stride * self.prompt_size(n)

    def answer_length(self, n: Length) -> Length:
        return self.stride * self.answer_size(n)

    def check(self, longest: int) -> None:
        if self.hints:
            self.require("hints", self.position_count(longest), longest)

    def require(self, option: str, least: int, longest: int) -> None:
        """Refuses a value of `option` below `least`, which the length `longest` needs."""
        if getattr(self, option) < least:
            raise UsageError(
                f"The task {self.spec} cannot be posed at length {longest}. Raise its option "
                f"{option} from {getattr(self, option)} to at least {least}."
            )

    def problem(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Problem:
        posed = self.pose(key, n, capacity)
        plain = posed.problem()
        if not self.hints:
            return plain
        spare = self.hints - self.position_count(n)
        first = len(self.symbols) + uniform_between(derive(key, "first hint"), 0, spare)
        in_prompt, in_answer = posed.prompt_positions, posed.answer_positions
        if in_prompt is None:
            in_prompt = jnp.arange(len(plain.prompt))
        if in_answer is None:
            in_answer = self.prompt_size(n) + jnp.arange(len(plain.answer))
        return Problem(
            prompt=rows(first + in_prompt, plain.prompt).ravel(),
            answer=rows(first + in_answer, plain.answer).ravel(),
            scored=rows(False, plain.scored).ravel() == 1,
            trained=jnp.repeat(plain.trained, 2),
            given=jnp.repeat(plain.given, 2),
        )

    def tags(
        self,
        prompt: Int[Array, "prompt"],
        n: Int[Array, ""],
        index: Int[Array, "T"],
        answer_start: Int[Array, ""],
    ) -> dict[str, Int[Array, "T"]]:
        if self.hints:
            size = self.prompt_size(n)
            # The separator has no hint, so each side of it is halved by itself.
            later = answer_start - size + (index - answer_start) // 2
            later = jnp.where(index < answer_start, size, later)
            index = jnp.where(index < 2 * size, index // 2, later)
            prompt, answer_start = prompt[1::2], answer_start - size
        tags = self.plain_tags(Slots(prompt, n, index, answer_start))
        return {name: tags[name] for name in self.tag_names}

    def shifted(self, value: float) -> Task:
        if not self.shift_option:
            raise UsageError(f"The task {self.name} has nothing to shift but its length.")
        change: dict[str, Any] = {self.shift_option: value}
        return dataclasses.replace(self, **change)


@dataclasses.dataclass(frozen=True)
class LetterTask(SymbolTask):
    """A task on `alphabet` letters, which are equally likely."""

    alphabet: Symbols = 8

    metric = "exact_match"
    marks: ClassVar[tuple[str, ...]]  # Its other symbols, whose ids follow those of the letters.

    @property
    def symbols(self) -> tuple[str, ...]:
        return (*letters(self.alphabet), *self.marks)

    @property
    def chance(self) -> float:
        return 1 / self.alphabet
