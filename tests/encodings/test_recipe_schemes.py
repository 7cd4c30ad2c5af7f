"""The positions and the scaling of Huang et al.'s and of Chiang and Cholak's recipes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import recipe_of

from pe_research.core import Context, Dims, UsageError, make_key
from pe_research.core.attention import attention_weights
from pe_research.encodings import parse_encoding


def test_a_shifted_example_may_lie_anywhere_in_its_table():
    encoding = parse_encoding("shifted(max_position=12)+learned(max_position=12)")

    def first(key, length, train):
        ctx = Context.at(jnp.arange(9), Dims(width=2, heads=1), key=key, train=train)
        return encoding.locate({}, ctx.replace(length=length), None).keys.pos[0, 0]

    draw = jax.jit(jax.vmap(first, (0, None, None)), static_argnums=2)
    keys = jax.random.split(make_key(0), 400)
    assert set(draw(keys, 9, True).tolist()) == {0, 1, 2, 3}
    assert set(draw(keys, 5, True).tolist()) == set(range(8))
    assert not draw(keys, 5, False).any()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("shifted(max_position=12)+learned", "longest training example"),
        ("shifted(max_position=99)+learned(max_position=98)", "would be shown 99"),
        ("shifted(max_position=99, max_offset=4)+learned", "no effect"),
        ("marked(position=99)", "no token has it"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(UsageError, match=message):
        recipe_of(encoding=spec)


def test_marked_adds_one_to_one_channel_of_one_position():
    ctx = Context.at(jnp.array([3, 1, 2]), Dims(width=2, heads=1))
    found = parse_encoding("marked(position=1)").embed({}, jnp.full((3, 2), 5.0), ctx)
    assert found.tolist() == [[5, 5], [6, 5], [5, 5]]


@pytest.mark.parametrize("causal", [False, True])
def test_ssmax_keeps_a_keys_share_however_many_others_there_are(causal):
    """A logit of g ln n against n - 1 of 0 has the weight n^g / (n^g + n - 1)."""
    ctx = Context.at(jnp.arange(50), Dims(width=2, heads=2, causal=causal))
    q, k = jnp.ones((50, 2, 1)), jnp.zeros((50, 2, 1)).at[0].set(1)
    params = {"ssmax.gain": jnp.array([1.0, 2.0])}
    weights = attention_weights(parse_encoding("ssmax"), params, q, k, k, ctx)[0][:, :, 0]
    n = np.arange(1, 51) if causal else np.full(50, 50)
    np.testing.assert_allclose(weights, [n**g / (n**g + n - 1) for g in (1, 2)], rtol=1e-5)
