import dataclasses
import functools

import jax
import numpy as np

from checkers import checker, context, method
from pe_research.core import Context, Dims
from pe_research.encodings.extension.attention_buckets import confidence


def compiled(check):
    """One program compiles faster than its operations do one by one."""
    return functools.wraps(check)(lambda s, a: jax.jit(lambda a: check(s, a))(a))


@checker
@compiled
def longrope(s, a):
    rope = method("rope", layout="half", base=s["base"])
    encoding = rope + method("longrope", factor=s["factor"])
    q, k, extension = a["q"][:, None], a["k"][:, None], encoding.parts[-1]
    ctx = context(k, False, positions=a["positions"])
    ctx = ctx.replace(dims=dataclasses.replace(ctx.dims, train_tokens=s["train_length"]))
    q, k, _ = encoding.qkv({"longrope.factors": a["rescale"]}, q, k, k, ctx)
    return {
        "inv_freq": extension.frequencies({"factors": a["rescale"]}, ctx),
        "amplitude": extension.amplitude(ctx.dims),
        "logits": encoding.dot({}, q, k, ctx)[0],
    }


@checker
@compiled
def attention_buckets(s, a):
    mixed = method("attention_buckets").combine(a["run_logits"][:, None])
    return {"weights": confidence(a["run_logits"])[:, 0], "logits": mixed[0]}


@checker
@compiled
def table_interpolation(s, a):
    # The table is trained with a third convention, so that the extension must bring its own.
    options = {"resize": "bicubic"} if s["mode"] == "bicubic" else {}
    encoding = method("learned_2d", resize="bilinear") + method("table_interpolation", **options)
    size, width = s["new_size"], a["table"].shape[-1]
    ctx = Context.on_grid((size, size), Dims(width=width, heads=1, axes=2))
    rows = encoding.embed({"learned_2d.table": a["table"]}, np.zeros((size**2, width)), ctx)
    return {"resized": ctx.to_grid(rows)}
