"""Refuses a spec in which a part or an option does nothing, given a run's data and sizes.

The test is an ablation: the same parameters and examples, with and without it. One difference is
proof of an effect, so the cheapest trial comes first and is usually the only one. Whatever cannot
be tried is accepted.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pe_research.checking.ablation import Ablation, parameter_shapes, stream_chunks, without_effect
from pe_research.core import Encoding, UsageError
from pe_research.core.composition import Composed, compose
from pe_research.core.extension import Ensemble, Fitted
from pe_research.encodings import parse_encoding
from pe_research.tasks import TextTask
from pe_research.training.recipe import Recipe
from pe_research.training.settings import EvalSettings

# A part that a later normalization cancels still leaves a trace, through that one's epsilon.
_CANCELLED = 1e-4
_ROUNDING = 1e-5
_EPSILON = 1e-4  # Options this small guard against rare values, which no trial need meet.
_TEXT_TAGS = {
    "document": "is one document. Split it with the option document_separator, give it more files",
    "separator": "has no sentence ends. Use text that has some",
}

_accepted: set[tuple[Any, ...]] = set()


def require_effect(recipe: Recipe, settings: EvalSettings) -> None:
    """Raises `UsageError` if a part or an option is idle. `recipe.check` must have passed."""
    task, encoding = recipe.task, compose(recipe.encoding)
    sizes = recipe.model.dims, recipe.trained[0], recipe.train.steps, *recipe.tested(settings)
    case = encoding, task, task.fingerprint, sizes, settings.shifts, settings.random_positions
    if case in _accepted:
        return
    require_structure(recipe)
    if idle := without_effect(recipe, settings, list(_ablations(recipe, settings))):
        raise UsageError(idle[0].refusal)
    _accepted.add(case)


def require_structure(recipe: Recipe) -> None:
    """A method for documents or sentences may still act on text without any, but not as named."""
    task = recipe.task
    for part in compose(recipe.encoding).parts:
        if isinstance(task, TextTask) and _reads_text_tags(part) and not _varies(part, task):
            tag = part.needs_tags[0]
            raise UsageError(
                f"{part.spec} works by the tag {tag!r}, which has no effect here: {task.spec} "
                f"{_TEXT_TAGS[tag]}, or remove {part.name}."
            )


def _reads_text_tags(part: Encoding) -> bool:
    return bool(part.needs_tags) and set(part.needs_tags) <= _TEXT_TAGS.keys()


def _varies(part: Encoding, task: TextTask) -> bool:
    """Whether the part's tags are anywhere unlike those of one token repeated."""
    tags_of = jax.jit(task.tags_of)
    for chunk in stream_chunks(task):
        real, plain = (
            tags_of(np.append(task.input_vocab, tokens))  # After the start marker.
            for tokens in (chunk, np.full_like(chunk, chunk[0]))
        )
        if not all(np.array_equal(real[tag], plain[tag]) for tag in part.needs_tags):
            return True
    return False


def _ablations(recipe: Recipe, settings: EvalSettings) -> Iterator[Ablation]:
    encoding = compose(recipe.encoding)
    parts, sizes = encoding.parts, [recipe.trained[-1], *recipe.tested(settings)]
    if any(part.is_procedure or isinstance(part, Ensemble | Fitted) for part in parts):
        return  # These run the model in ways of their own.
    where = (
        f"has no effect in {encoding.spec} on {recipe.task.spec}: in training and up to the "
        f"{recipe.axis} {max(sizes, key=recipe.tokens)}, the model computes the same"
    )
    for place, part in enumerate(parts):
        before, after = parts[:place], parts[place + 1 :]
        # The whole text has been searched for its tags, which a few windows could miss.
        searched = isinstance(recipe.task, TextTask) and _reads_text_tags(part)
        if not searched and (before or after or part.needs_tags or part.overrides("mask")):
            rest = _valid(recipe, settings, *before, *after)
            # Parsing brings back a part that another one needs.
            if rest and len(rest.parts) < len(parts):
                rivals = [other.name for other in after if _share_a_hook(part, other)]
                refusal = f"{part.spec} {where} without it. {_advice(part, rivals)}"
                yield Ablation((rest,), _CANCELLED if rivals else _ROUNDING, refusal)
        for name, values in _other_values(part):
            others = []
            with contextlib.suppress(UsageError):
                changed = [dataclasses.replace(part, **{name: value}) for value in values]
                others = [_valid(recipe, settings, *before, new, *after) for new in changed]
            if others and all(other and _same_parameters(recipe, other) for other in others):
                yield Ablation(
                    tuple(filter(None, others)),
                    0.0 if isinstance(getattr(part, name), float) else _ROUNDING,
                    f"{part.name}'s option {name} {where} with its default, {values[0]!r}. It may "
                    "act only at other sizes or on other data, or another part may override it. "
                    "Remove it, or change its value or the sizes.",
                )


def _other_values(part: Encoding) -> Iterator[tuple[str, list[Any]]]:
    """For each option that was given, values that must all leave the model as it is."""
    if part.overrides("constrain"):  # It may act only on values that training reaches.
        return
    defaults = {field.name: field.default for field in dataclasses.fields(part)}
    for name, value in part.changed().items():
        if isinstance(value, float) and 0 < abs(value) <= _EPSILON:
            continue
        if defaults[name] is not None:
            yield name, [defaults[name]]
        # None often stands for a size of the model. To spell that size out is no mistake.
        elif type(value) in (int, float):
            yield name, [None, 2 * value + 2]


def _valid(recipe: Recipe, settings: EvalSettings, *parts: Encoding) -> Composed | None:
    """The encoding that a user would get by writing `parts`, if this run could take it."""
    try:
        encoding = parse_encoding(Composed(parts).spec)
        dataclasses.replace(recipe, encoding=encoding).check(settings)
    except UsageError:
        return None
    return encoding


def _same_parameters(recipe: Recipe, other: Encoding) -> bool:
    """An option that sizes a table, or exempts it from weight decay, has an effect by that."""
    ours, theirs = ((parameter_shapes(e, recipe), e.no_decay) for e in (recipe.encoding, other))
    return bool(ours == theirs)


def _share_a_hook(a: Encoding, b: Encoding) -> bool:
    """One that hands numbers from part to part."""
    hooks = ("positions", "embed", "block", "qk_input", "pairwise", "qkv", "logits", "output")
    return any(a.overrides(hook) and b.overrides(hook) for hook in hooks)


def _advice(part: Encoding, rivals: list[str]) -> str:
    if rivals:
        return (
            f"Parts apply in the order written, so {' or '.join(rivals)} may cancel it. Reorder "
            "them, or remove it."
        )
    if part.needs_tags:
        return f"The tag {part.needs_tags[0]!r} may never vary. Change the task, or remove it."
    return "It may act only at larger sizes. Test at those, change its options, or remove it."
