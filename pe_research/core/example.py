"""One sequence, as tasks hand it to models."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Example:
    """A prompt, its answer from slot `answer_start`, and padding from slot `length`."""

    tokens: Int[Array, "T"]
    coords: Float[Array, "T A"]
    scored: Bool[Array, "T"]  # Which answer tokens count towards accuracy.
    answer_start: Int[Array, ""]
    length: Int[Array, ""]
    tags: dict[str, Array] = dataclasses.field(default_factory=dict)  # Each of shape (T, ...).
    # Answer slots that are left out of the loss, and those that the model is handed.
    untrained: Bool[Array, "T"] | None = None
    given: Bool[Array, "T"] | None = None
    # An image, which stands for the prompt. Its labels are then the only tokens.
    patches: UInt8[Array, "rows columns F"] | None = None
    # For a coordinate network: where each slot is, and the true values there. For an image in
    # training, `values` may hold the weight of each class in each label.
    points: Float[Array, "T A"] | None = None
    values: Float[Array, "T channels"] | None = None

    @property
    def is_answer(self) -> Bool[Array, "T"]:
        index = jnp.arange(len(self.tokens))
        return (index >= self.answer_start) & (index < self.length)

    @property
    def is_known(self) -> Bool[Array, "T"]:
        """The slots whose tokens the model need not work out."""
        in_prompt = jnp.arange(len(self.tokens)) < self.answer_start
        return in_prompt if self.given is None else in_prompt | self.given

    @property
    def is_trained(self) -> Bool[Array, "T"]:
        return self.is_answer if self.untrained is None else self.is_answer & ~self.untrained

    def reordered(self, order: Int[Array, "T"]) -> "Example":
        """The example with slot i holding what slot `order[i]` held, coordinates included."""
        names = ("tokens", "coords", "scored", "tags", "untrained", "given")
        per_token = {name: getattr(self, name) for name in names}
        return dataclasses.replace(self, **jax.tree.map(lambda a: a[order], per_token))
