"""Fourier number embedding: a number x is (cos, sin)(2 pi x/T) for T = 10, 100, ... 10^digits.

It encodes value, not position. The pairs fill the first channels and the rest are 0; by default
there are as many as fit, and a number's higher digits are lost. Phases are built up digit by digit,
so float32 loses none of the low ones.

The authors give each number one token, and read all of the answer's digits from one state. Here
numbers stay written in digits, and the code is added to the last token of each number in the
prompt.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pe_research.core import Context, Count, Encoding, Params, Setup, UsageError


def number_features(digits: Float[Array, "Q n"], width: int) -> Float[Array, "Q width"]:
    """`digits` has the least significant first."""

    def carry_on(phase: Array, digit: Array) -> tuple[Array, Array]:
        return (digit + phase) / 10, (digit + phase) / 10

    angle = 2 * jnp.pi * jax.lax.scan(carry_on, jnp.zeros(len(digits)), digits.T)[1].T
    pairs = jnp.stack([jnp.cos(angle), jnp.sin(angle)], -1).reshape(len(digits), -1)
    return jnp.pad(pairs, [(0, 0), (0, width - pairs.shape[1])])


@dataclasses.dataclass(frozen=True)
class Fone(Encoding):
    """Adds each number's value, as phases of the powers of ten, to its last digit."""

    name = "fone"
    paper = "Zhou et al. 2025, arXiv 2502.09741"
    evidence = "authors' code"
    reads = ()
    mixes_tokens = "within documents"
    needs_tags = ("significance", "radix")
    shift_invariant = True

    digits: Count | None = None

    def check(self, setup: Setup) -> None:
        if 2 * (self.digits or 1) > setup.dims.width:
            raise UsageError("fone needs two channels for each digit. Raise model.width.")

    def embed(self, params: Params, x: Float[Array, "Q D"], ctx: Context) -> Float[Array, "Q D"]:
        keys, size = ctx.keys, ctx.keys.tags["significance"]
        is_digit = (keys.ids < keys.tags["radix"]) & (keys.index < ctx.answer_start)
        goes_on = jnp.roll(is_digit, -1) & ctx.may_read(keys.index, keys.index + 1)
        is_last = ctx.select(is_digit & ~goes_on)
        # With the tag "radix", a digit's significance is its index in its number.
        power, size = jnp.arange(self.digits or ctx.dims.width // 2), ctx.select(size)[:, None]
        slots = (ctx.queries.index[:, None] - size + 1 + power).clip(0, len(keys.ids) - 1)
        is_read = (power < size) & ctx.may_read(ctx.queries.index[:, None], slots)
        digits = jnp.where(is_read, jnp.take(keys.ids, slots), 0)
        return x + is_last[:, None] * number_features(digits.astype(jnp.float32), ctx.dims.width)
