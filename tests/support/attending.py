"""Attention and its gradients, mapped over members and examples as in training."""

import jax
import jax.numpy as jnp
import numpy as np

from pe_research.core import Context, Dims, attend, make_key
from pe_research.encodings import parse_encoding


def attention_and_gradients(
    spec, dtype="float32", *, tokens=7, causal=True, lengths=None, dropout=0.0, **options
):
    """For 2 members by 3 examples, which share their member's parameters."""
    encoding, random = parse_encoding(spec), np.random.default_rng(0)
    dims = Dims(width=16, heads=2, causal=causal)
    shapes = jax.eval_shape(lambda: encoding.params_at(encoding.init_all(make_key(0), dims), 0))
    params = jax.tree.map(lambda a: random.normal(size=(2, *a.shape)).astype(a.dtype), shapes)
    *qkv, d_out = jnp.asarray(random.normal(size=(4, 2, 3, tokens, 2, 8)), dtype)

    def one(length, params, q, k, v):
        ctx = Context.at(jnp.arange(tokens), dims, key=make_key(0), attention_dropout=dropout)
        if length is not None:
            ctx = ctx.with_keys(valid=jnp.arange(tokens) < length)
        return attend(encoding, params, q, k, v, encoding.locate(params, ctx, 0), **options).out

    def batch(*given):
        return jax.vmap(one, (0, None, 0, 0, 0))(lengths and jnp.array(lengths), *given)

    @jax.jit
    @jax.vmap
    def both(params, qkv, d_out):
        out, pull_back = jax.vjp(batch, params, *qkv)
        return jax.tree.map(lambda a: a.astype(jnp.float32), (out, pull_back(d_out)))

    return both(params, qkv, d_out)
