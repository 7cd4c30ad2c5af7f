"""The scratchpad format of Kazemnejad et al. (2023), arXiv:2305.19466."""

import dataclasses
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from pe_research.errors import UsageError
from pe_research.tasks.decoder.base import Posed, SymbolTask
from pe_research.tasks.decoder.layout import joined, kept
from pe_research.tasks.task import Length

Part = Literal["input", "computation", "output", "variables", "remaining"]
PARTS: tuple[Part, ...] = get_args(Part)


class Working(NamedTuple):
    """A problem that is solved in n steps, each of which uses up one item of the prompt."""

    prompt: Int[Array, "prompt"]
    result: Int[Array, "R"]
    # A row for each step. Under "remaining", a row for each item, if not that of "input".
    parts: dict[str, Int[Array, "capacity _"]]
    used_at: Int[Array, "capacity"] | None = None  # Each item's step, if they are out of order.


@dataclasses.dataclass(frozen=True)
class ScratchpadTask(SymbolTask):
    """A task that can write out its n steps before its result.

    `scratchpad` lists the parts that a step shows: the item it reads ("input"), its
    "computation", its "output", the updated "variables", and the items still to be read
    ("remaining", which makes the answer's length quadratic in n). They come in that order, and
    `;` ends the step. Steps are trained, but only the result is scored. The paper labels the
    parts in words; here their fixed widths tell them apart.
    """

    scratchpad: tuple[Part, ...] = ()

    family = "reasoning"

    if TYPE_CHECKING:  # A class attribute, or a property.

        @property
        def widths(self) -> dict[str, int]:
            """Tokens in a row of each part that the task has."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in self.scratchpad:
            if part not in self.widths:
                raise UsageError(
                    f"A step of {self.name} has no {part!r}. Choose from {list(self.widths)}."
                )
            if self.scratchpad.count(part) > 1:
                raise UsageError(f"scratchpad lists {part!r} more than once.")
        # One format has one spec, in whatever order its parts were listed.
        object.__setattr__(self, "scratchpad", tuple(p for p in PARTS if p in self.scratchpad))

    def result_size(self, n: Length) -> Length:
        return n * 0 + 1

    def work(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Working:
        raise NotImplementedError

    def steps_size(self, n: Length) -> Length:
        size = n if self.scratchpad else n * 0
        for part in self.scratchpad:
            size = size + self.widths[part] * (n * (n - 1) // 2 if part == "remaining" else n)
        return size

    def answer_size(self, n: Length) -> Length:
        return self.steps_size(n) + self.result_size(n)

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Posed:
        prompt, result, parts, used_at = self.work(key, n, capacity)
        if not self.scratchpad:
            return Posed(prompt, result)
        step = jnp.arange(capacity)
        blocks = [(parts[part], jnp.array(True)) for part in self.scratchpad if part != "remaining"]
        if "remaining" in self.scratchpad:
            is_left = (step < n) & ((step if used_at is None else used_at) > step[:, None])
            listed = parts["remaining" if "remaining" in parts else "input"]
            items = jnp.tile(listed.ravel(), (capacity, 1))
            blocks.append((items, jnp.repeat(is_left, self.widths["remaining"], axis=1)))
        blocks.append((jnp.full((capacity, 1), self.symbols.index(";")), jnp.array(True)))
        tokens = jnp.hstack([block for block, _ in blocks])
        shown = jnp.hstack([jnp.broadcast_to(mask, block.shape) for block, mask in blocks])
        steps = kept(tokens.ravel(), shown.ravel(), self.steps_size(capacity))
        answer = joined((steps, self.steps_size(n)), (result, self.result_size(n)))
        return Posed(prompt, answer, scored=jnp.arange(len(answer)) >= self.steps_size(n))
