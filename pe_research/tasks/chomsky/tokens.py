"""Helpers for token arrays whose size is static while the length of their real part is traced."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

# Closes an answer whose length depends on the prompt. Zeros pad the rest.
END = 2


def uniform_tokens(key: PRNGKeyArray, vocab: int, capacity: int) -> Int[Array, "capacity"]:
    """Independent tokens, each uniform on 0..vocab-1."""
    return jax.random.randint(key, (capacity,), 0, vocab, jnp.int32)


def uniform_between(key: PRNGKeyArray, low: int, high: Int[Array, ""]) -> Int[Array, ""]:
    """One integer, uniform on low..high with both included; `low` if that range is empty."""
    return jax.random.randint(key, (), low, high + 1, jnp.int32)


def fill_tail(tokens: Int[Array, "T"], length: ArrayLike, fill: ArrayLike) -> Int[Array, "T"]:
    """`tokens` with all but the first `length` replaced by `fill`."""
    return jnp.where(jnp.arange(len(tokens)) < length, tokens, fill)


def shift(tokens: Int[Array, "T"], offset: int | Int[Array, ""]) -> Int[Array, "T"]:
    """`tokens` moved to higher indices, or to lower ones if `offset` is negative. Zeros enter."""
    source = jnp.arange(len(tokens)) - offset
    return jnp.where((source >= 0) & (source < len(tokens)), jnp.roll(tokens, offset), 0)


def carried(columns: Int[Array, "W"], radix: int) -> tuple[Int[Array, "W"], Int[Array, "W"]]:
    """The little-endian digits that column sums give, and the carry out of each column."""

    def carry_over(carry: Array, column: Array) -> tuple[Array, tuple[Array, Array]]:
        carry, digit = jnp.divmod(carry + column, radix)
        return carry, (digit, carry)

    return jax.lax.scan(carry_over, jnp.int32(0), columns)[1]


def one_token(value: ArrayLike) -> Int[Array, "1"]:
    """A scalar as an answer."""
    return jnp.asarray(value, jnp.int32)[None]


def close_with_end(tokens: Int[Array, "R"], length: Int[Array, ""]) -> Int[Array, "R"]:
    """The first `length` tokens, then END, then zeros."""
    return jnp.where(jnp.arange(len(tokens)) == length, END, fill_tail(tokens, length, 0))


def up_to_end(answer: Int[Array, "R"]) -> Bool[Array, "R"]:
    """True up to and including the first END."""
    return jnp.arange(len(answer)) <= jnp.argmax(answer == END)
