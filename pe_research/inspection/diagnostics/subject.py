"""The run that is inspected, and the activations that several diagnostics share."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from pe_research.analysis.diagnostics.arrays import distances
from pe_research.analysis.diagnostics.rotary import Pairs, find_pairs
from pe_research.core import Dims, Encoding, Example
from pe_research.core.composition import compose
from pe_research.inspection.interventions import rotated_channels
from pe_research.inspection.reader import Arrays, Reader
from pe_research.models.ensemble import ensemble_in
from pe_research.training.recipe import InputSize
from pe_research.training.settings import EvalSettings

_MOST_SCORES = 2**24  # In one array of attention weights.
_MOST_EXAMPLES = 32
_NO_ATTENTION = "Every layer is recurrent, so none has attention."


class DoesNotApply(Exception):
    """The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DoesNotApply(reason)


def finite(arrays: Arrays) -> Arrays:
    sound = all(np.isfinite(array).all() for array in arrays.values())
    require(sound, "The model's activations are not finite on these inputs.")
    return arrays


def listed(labels: Iterable[object], values: Iterable[float], form: str = ".2f") -> str:
    return "; ".join(f"{label}: {v:{form}}" for label, v in zip(labels, values, strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    reader: Reader
    tests: EvalSettings

    def at(self, size: InputSize) -> "Subject":
        if size == self.reader.size:
            return self
        reader = dataclasses.replace(self.reader, size=size, count=_MOST_EXAMPLES)
        return Subject(reader, self.tests)

    @property
    def dims(self) -> Dims:
        return self.reader.model.dims

    @property
    def is_field(self) -> bool:
        return self.reader.model.settings.kind == "field"

    @property
    def parts(self) -> tuple[Encoding, ...]:
        return compose(self.reader.model.encoding).parts

    def overrides(self, *hooks: str) -> bool:
        return any(map(self.reader.model.encoding.overrides, hooks))

    @property
    def notes(self) -> list[str]:
        if self.is_field:
            return []
        reader, is_text = self.reader, self.reader.recipe.has_start_marker
        notes = {
            "Inputs are validation examples with no padding. Dropout is off. Layers, heads, "
            "channels and tokens count from 0.": True,
            "A decoder is run with teacher forcing. Its last token predicts nothing, and is left "
            "out.": self.dims.causal and not is_text,
            "Shuffled inputs have each token or patch drawn at random from all those in the "
            "examples, so that content gives no position away.": not is_text,
            "Windows that begin anywhere in the text serve as the shuffled inputs. Their start "
            "marker is not measured.": is_text,
            f"{len(reader.rows)} of the {len(reader.coords)} tokens are measured, spread over the "
            "whole input.": len(reader.rows) < len(reader.coords),
            "Any random positions are drawn anew for each example. Distances are between true "
            "positions.": self.overrides("positions") and reader.random_positions,
            "This encoding changes what the heads put out, so the attention weights do not tell "
            "all that they mix.": self.overrides("mix", "output"),
            f"The layers {list(self.dims.recurrent_layers)} are recurrent. Their mixer's output "
            "counts as the attention's.": self.dims.recurrent_layers,
            "The model is an ensemble. All but the accuracy comes from its first "
            "member.": ensemble_in(reader.model.encoding),
        }
        return [note for note, holds in notes.items() if holds]

    @property
    def few(self) -> int:
        """How many examples' attention weights to hold at once."""
        scores = self.dims.layers * self.dims.heads * self.distance.size
        return int(np.clip(_MOST_SCORES // scores, 1, _MOST_EXAMPLES))

    @functools.cached_property
    def offset(self) -> Float[np.ndarray, "Q K A"]:
        """The key's position minus the query's."""
        return self.reader.coords - self.reader.coords[self.reader.rows, None]

    @functools.cached_property
    def distance(self) -> Float[np.ndarray, "Q K"]:
        """NaN for a class token, and for a decoder's first key: it is an attention sink."""
        apart = distances(self.reader.coords[self.reader.rows], self.reader.coords)
        apart[:, : self.dims.causal] = np.nan
        return apart

    @property
    def attention_layers(self) -> list[int]:
        """The layers for which arrays of attention have an entry."""
        require(self.dims.attention_layers, _NO_ATTENTION)
        return self.dims.attention_layers

    @property
    def attention_names(self) -> list[str]:
        return [self.layer_names[layer] for layer in self.attention_layers]

    @functools.cached_property
    def heads(self) -> Arrays:
        """Each head's vectors, logits and attention weights, on real examples."""
        names = "attention", "visible", "product", "q", "k", "v", "hooked_q", "hooked_k"
        found = self.attention(self.few, *names)
        return finite(found | {"product": np.where(found["visible"], found["product"], 0)})

    def attention(self, count: int, *names: str) -> Arrays:
        """Arrays of the layers with attention, on `count` real examples."""
        require(self.dims.attention_layers, _NO_ATTENTION)
        return self.reader.activations(self.reader.examples, count, *names)

    @functools.cached_property
    def varying(self) -> np.ndarray:
        """Which of the measured tokens vary. A start marker or a class token is always the same."""
        fixed = self.dims.class_token or self.reader.recipe.has_start_marker
        return np.flatnonzero(self.reader.rows >= fixed)

    @property
    def coords(self) -> Float[np.ndarray, "T A"]:
        return self.reader.coords[self.reader.rows[self.varying]]

    @property
    def shuffled(self) -> Example:
        if self.reader.shuffled is None:
            raise DoesNotApply("It needs shuffled inputs, and the recipe defines no `shuffled`.")
        return self.reader.shuffled

    @functools.cached_property
    def states(self) -> Arrays:
        """The hidden states on shuffled inputs, as (L, N, T, channels)."""
        reader, names = self.reader, ("stream", "attention_output", "neurons")
        require(len(self.varying) >= 4, "It needs at least 4 tokens. Inspect a larger input.")
        count = len(reader.examples.tokens)
        require(count >= 32, f"It needs at least 32 validation examples, and there are {count}.")
        found = reader.activations(self.shuffled, count, *names, rows=reader.rows[self.varying])
        return finite({name: array.swapaxes(0, 1) for name, array in found.items()})

    @property
    def layer_names(self) -> list[str]:
        return [f"layer {layer}" for layer in range(self.dims.layers)]

    @property
    def stream_names(self) -> list[str]:
        return ["input", *(f"after {name}" for name in self.layer_names)]

    @functools.cached_property
    def pairs(self) -> dict[int, Pairs]:
        """For each layer in which the encoding is seen to rotate channels in pairs."""
        if not self.overrides("qkv"):
            return {}
        reader = self.reader
        rows = np.flatnonzero((reader.coords < 16).all(-1))
        rotated = reader.measure(rotated_channels, reader.examples, 1, rows)["rotated"][0]
        found = (find_pairs(layer, reader.coords[rows]) for layer in rotated)
        return {
            layer: pairs for layer, pairs in zip(self.attention_layers, found, strict=True) if pairs
        }
