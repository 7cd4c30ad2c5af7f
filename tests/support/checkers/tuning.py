"""Methods that are added in fine-tuning."""

import numpy as np

from checkers import by_token, checker, context, method


@checker
def psc(s, a):
    (x,) = by_token(a["x"])
    params = {"q1": a["w1"], "q2": a["w2"], "k1": a["w1"], "k2": a["w2"]}
    q, k, _ = method("psc").qkv(params, x, x, x, context(x, causal=True))
    np.testing.assert_array_equal(q, k)
    return {"y": q.swapaxes(0, 1)}
