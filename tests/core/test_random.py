"""The generator's statistics, along each direction in which training draws from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from pe_research.core import derive, make_key

COUNT = 2**18
NUMBERS = jnp.arange(COUNT)


def first_words(key_of):
    return jax.vmap(lambda number: jax.random.bits(key_of(number)))(NUMBERS)


STREAMS = {
    "one key": lambda: jax.random.bits(make_key(0), (COUNT,)),
    "seeds": lambda: first_words(make_key),
    "steps": lambda: first_words(lambda step: make_key(0, "train", step)),
    "a grid of labels": lambda: first_words(lambda n: make_key(0, n // 512, n % 512)),
    "splits": lambda: jax.vmap(jax.random.bits)(jax.random.split(make_key(0), COUNT)),
    "rows of examples": lambda: jax.vmap(lambda n: jax.random.bits(make_key(0, n), (64,)))(
        NUMBERS[: COUNT // 64]
    ).ravel(),
}


@pytest.mark.parametrize("name", STREAMS)
def test_bytes_are_uniform_and_independent(name):
    words = np.array(jax.jit(STREAMS[name])())
    octets = words.view(np.uint8).reshape(COUNT, 4).astype(int)
    pairs = [(octets[:, 0], octets[:, 3])]
    for lag in (1, 2, 64, 512):
        early, late = octets.reshape(-1, 2, lag, 4).swapaxes(0, 1).reshape(2, -1, 4)
        pairs += [(early[:, byte], late[:, byte]) for byte in (0, 3)]
    for a, b in pairs:
        for cells in (a, a // 8 * 32 + b // 8, a % 32 * 32 + b % 32):
            # Too even is as wrong as too uneven. 162 such checks all pass 997 times in 1000.
            assert 1e-5 < stats.chisquare(np.bincount(cells)).pvalue < 1 - 1e-5


def test_purposes_orders_and_splits_give_different_keys():
    key = make_key(0)
    keys = [
        key,
        derive(key, 0),
        derive(key, 1, 2),
        derive(key, 2, 1),
        derive(key, "a"),
        make_key(1),
    ]
    keys += [*jax.random.split(key)]
    assert len({tuple(jax.random.key_data(k).tolist()) for k in keys}) == len(keys)


def test_a_longer_draw_begins_with_the_shorter():
    short, long = (jax.random.randint(make_key(0), (n,), 0, 1000) for n in (5, 12))
    np.testing.assert_array_equal(long[:5], short)
