"""What position schemes share: their draws, their refusals and the end of the prompt."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from pe_research.core import Context, Dims, Encoding, Setup, Size, UsageError, derive


class Draws:
    """A scheme's random numbers. Override these to replay draws that were made elsewhere."""

    def integer(
        self, key: PRNGKeyArray, purpose: str, low: ArrayLike, high: ArrayLike
    ) -> Int[Array, ""]:
        """Uniform from `low` to `high`, both included; `low` if that range is empty."""
        return jax.random.randint(derive(key, purpose), (), low, jnp.add(high, 1))

    def fraction(self, key: PRNGKeyArray, purpose: str) -> Float[Array, ""]:
        return jax.random.uniform(derive(key, purpose))


def on_axis(purpose: str, axis: int) -> str:
    """What to call a draw, so that each axis has its own."""
    return f"{purpose} on axis {axis}" if axis else purpose


def is_drawing(ctx: Context) -> bool:
    """Whether a scheme that is random only in training should draw in this pass."""
    return ctx.train and ctx.random_positions


def prompt_slots(ctx: Context) -> Int[Array, ""]:
    """The token that predicts a decoder's first answer token counts with the answer.

    It is the separator, or in a task without one the prompt's last token.
    """
    return ctx.answer_start - int(ctx.dims.causal)


def require_first(name: str, setup: Setup) -> None:
    if not setup.in_order:
        raise UsageError(
            f"{name} needs the positions 0, 1, 2... Write it before any other scheme, or keep one."
        )


def require_absolute_reader(name: str, setup: Setup) -> None:
    readers = [partner for partner in setup.partners if partner.reads]
    if all(reader.shift_invariant for reader in readers):
        raise UsageError(
            f"{name} moves all positions alike, which has no effect on "
            f"{'+'.join(reader.name for reader in readers)}. Use an absolute encoding, such as "
            "sinusoidal or learned."
        )


@dataclasses.dataclass(frozen=True)
class FirstScheme(Encoding):
    """A scheme that starts from the positions 0, 1, 2..., so no other may come before it."""

    reads = ()

    def check(self, setup: Setup) -> None:
        require_first(self.name, setup)


@dataclasses.dataclass(frozen=True)
class LongerWindow(FirstScheme):
    """A scheme that spreads a training example's positions over a longer window."""

    max_position: Size | None = None  # By default four times the longest training example.

    def window(self, dims: Dims) -> int:
        return self.max_position or 4 * dims.train_tokens

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if self.window(setup.dims) < setup.dims.train_tokens:
            raise UsageError(
                f"{self.name} cannot fit {setup.dims.train_tokens} training tokens below "
                f"max_position={self.max_position}. Raise it, or train on shorter lengths."
            )

    def shows(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, span=max(setup.span, self.window(setup.dims)))
