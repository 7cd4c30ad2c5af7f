"""Retrieval from text and frames in one sequence."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from pe_research.core.options import Within
from pe_research.core.random import derive
from pe_research.errors import UsageError
from pe_research.tasks.chomsky.tokens import uniform_between, uniform_tokens
from pe_research.tasks.decoder.base import Posed, Slots, SymbolTask
from pe_research.tasks.decoder.layout import letters, rows
from pe_research.tasks.task import Length

COLOURS, WORDS, CAPTIONS = 8, 8, 2
QUESTIONS = ("left", "above", "before", "caption")
MARK = COLOURS
FIRST_WORD = MARK + 1
FIRST_QUESTION = FIRST_WORD + WORDS
NOTHING = FIRST_QUESTION + len(QUESTIONS)


@dataclasses.dataclass(frozen=True)
class FrameLookup(SymbolTask):
    """Among n frames and two captions, find the marked cell and say what is around it.

    A frame is `side` by `side` random digits, row by row. One word comes first, and another before
    a random frame or at the end; the frames after a word are a clip. One cell, not in a top row or
    a left column, is `*`. The answers are the digits to its left, above it, and at its position one
    frame earlier, and its clip's caption. In a clip's first frame, the third is given as `-`.
    """

    side: Annotated[int, Within(lambda n: 2 <= n <= 64, "from 2 to 64")] = 3

    name = "frame_lookup"
    family = "mixed"
    example = "c 1 2 3 4 5 6 7 0 1 f 5 2 7 3 * 0 4 4 1 -> (left) 3 (above) 2 (before - caption) f"
    symbols = (*map(str, range(COLOURS)), "*", *letters(WORDS), *QUESTIONS, "-")
    chance = 1 / COLOURS  # For each question: there are as many words as colours.
    tag_names = ("frame", "row", "column", "frames", "rows", "columns")
    shift_axis, shift_option, shifts = "side", "side", (3, 4, 6)

    def check(self, longest: int) -> None:
        if self.hints:
            raise UsageError("Index hints would break frame_lookup's frames apart. Remove hints.")

    def prompt_size(self, n: Length) -> Length:
        return n * self.side**2 + CAPTIONS

    def answer_size(self, n: Length) -> Length:
        return n * 0 + 8

    def pose(self, key: PRNGKeyArray, n: Int[Array, ""], capacity: int) -> Posed:
        side, area = self.side, self.side**2
        cells = uniform_tokens(derive(key, "cells"), COLOURS, capacity * area)
        words = FIRST_WORD + uniform_tokens(derive(key, "words"), WORDS, CAPTIONS)
        cut = uniform_between(derive(key, "cut"), 1, n)  # The frames of the first clip.
        frame = uniform_between(derive(key, "frame"), 0, n - 1)
        row, column = jax.random.randint(derive(key, "cell"), (2,), 1, side)
        marked = frame * area + row * side + column

        index, second = jnp.arange(self.prompt_size(capacity)), 1 + cut * area
        cell = index - 1 - (index > second)
        prompt = jnp.where(cell == marked, MARK, cells.take(cell, mode="clip"))
        prompt = jnp.where(index == 0, words[0], jnp.where(index == second, words[1], prompt))

        has_earlier = (frame != 0) & (frame != cut)
        left, above, earlier = cells.take(marked - jnp.array([1, side, area]), mode="clip")
        caption = jnp.where(frame < cut, words[0], words[1])
        answers = jnp.stack([left, above, jnp.where(has_earlier, earlier, NOTHING), caption])
        asked = rows(False, jnp.ones(4, bool).at[2].set(has_earlier)).ravel() == 1
        return Posed(prompt, rows(FIRST_QUESTION + jnp.arange(4), answers).ravel(), asked)

    def plain_tags(self, slots: Slots) -> dict[str, Int[Array, "T"]]:
        prompt, n, index, _ = slots
        side, area = self.side, self.side**2
        is_cell = (index < self.prompt_size(n)) & (prompt.take(index, mode="clip") <= MARK)
        opened = jax.lax.cummax(jnp.where(is_cell, -1, index))
        closed = jax.lax.cummin(jnp.where(is_cell, len(index), index), reverse=True)
        cell, frames = index - opened - 1, (closed - opened - 1) // area
        within = cell // area, cell % area // side, cell % side
        values = jnp.broadcast_arrays(*within, frames, side, side)
        return {name: is_cell * value for name, value in zip(self.tag_names, values, strict=True)}
