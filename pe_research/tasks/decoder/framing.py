"""The format of Huang et al., A Formal Framework for Understanding Length Generalization in
Transformers (github.com/lacoco-lab/length_generalization)."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from pe_research.tasks.decoder.base import SymbolTask
from pe_research.tasks.task import Length, Problem


@dataclasses.dataclass(frozen=True)
class FramedTask(SymbolTask):
    """If `framed`, `^` opens the prompt and `.` closes the answer, and neither has an index hint.

    The closing token is scored, so reports rank by exact match. A subclass has no tags, and ends
    its `symbols` with `frame`.
    """

    framed: bool = False

    stops: ClassVar[bool] = True  # Whether it ends with `.` anyway. If not, one token answers it.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.framed:
            object.__setattr__(self, "metric", "exact_match")

    @property
    def frame(self) -> tuple[str, ...]:
        """The symbols that `framed` adds."""
        return () if not self.framed else ("^",) if self.stops else ("^", ".")

    @property
    def exact_chance(self) -> float:
        return 0.0 if self.stops else self.chance

    def prompt_length(self, n: Length) -> Length:
        return super().prompt_length(n) + self.frame.count("^")

    def answer_length(self, n: Length) -> Length:
        return super().answer_length(n) + self.frame.count(".")

    def problem(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Problem:
        prompt, *answer = super().problem(key, n, capacity)
        if "^" in self.frame:
            prompt = jnp.append(self.symbols.index("^"), prompt)
        if "." in self.frame:
            ending, last = (self.symbols.index("."), True, True, False), self.answer_length(n) - 1
            pairs = zip(answer, ending, strict=True)
            answer = [jnp.append(array, end).at[last].set(end) for array, end in pairs]
        return Problem(prompt, *answer)
