"""A checker for each file of reference values, named as its method.

It gets a case's settings, and its parameters and inputs as arrays, and returns what the case calls
its outputs.
"""

import numpy as np

from pe_research.core import Context, Dims, attend
from pe_research.core.attention import attention_weights
from pe_research.encodings import known_encodings

CHECKERS = {}


def checker(function):
    CHECKERS[function.__name__] = function
    return function


def method(name, **options):
    return known_encodings()[name](**options)


def by_token(*arrays):
    """The files have heads first, and the hooks tokens first."""
    return [array.swapaxes(0, 1) for array in arrays]


def context(k, causal, queries=None, positions=None):
    """The context of keys `k`, whose last tokens are the queries."""
    size, heads, head_width = k.shape
    positions = np.arange(size) if positions is None else positions
    dims = Dims(width=heads * head_width, heads=heads, causal=causal, axes=np.size(positions[0]))
    ctx = Context.at(positions, dims, layer=0)
    return ctx.rows(size - queries, queries) if queries else ctx


def weights_and_out(encoding, params, a, causal):
    q, k, v = by_token(a["q"], a["k"], a.get("v", a["k"]))
    arguments = encoding, params, q, k, v, context(k, causal, len(q))
    return {
        "weights": attention_weights(*arguments)[0],
        "out": attend(*arguments).out.swapaxes(0, 1),
    }


def embedded(encoding, params, positions, x):
    ctx = Context.at(positions, Dims(width=x.shape[-1], heads=1))
    return encoding.embed(params, x, ctx)
