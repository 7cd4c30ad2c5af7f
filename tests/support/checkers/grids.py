import functools
import typing

import jax
import jax.numpy as jnp
import numpy as np

from checkers import by_token, checker, method
from pe_research.core import Context, Dims, attend
from pe_research.encodings.vision.irpe import piecewise
from pe_research.encodings.vision.resizing import Resize
from pe_research.encodings.vision.rope_mixed import tilted_frequencies
from pe_research.encodings.vision.swin import entry_of


def compiled(function):
    """One program for a case is several times quicker than one for each operation."""
    return functools.wraps(function)(lambda s, a: jax.jit(functools.partial(function, s))(a))


def on_grid(grid, width, heads=1, **sizes):
    dims = Dims(width=width, heads=heads, axes=len(grid), **{"train_grid": tuple(grid), **sizes})
    return Context.on_grid(tuple(grid), dims, layer=0)


def added(encoding, params, ctx):
    x = np.zeros((len(ctx.keys.pos), ctx.dims.width), np.float32)
    return encoding.embed(params, x, ctx)


def turned(encoding, params, s, a):
    q, k = by_token(a["q"], a["k"])
    ctx = on_grid(s["grid"], q[0].size, len(a["q"]))
    q, k, _ = by_token(*encoding.qkv(params, q, k, k, ctx))
    return {"q_rot": q, "k_rot": k}


@checker
@compiled
def learned_2d(s, a):
    ctx = on_grid(s["new_grid"], a["table"].shape[-1], train_grid=tuple(s["grid"]))
    return {
        how: ctx.to_grid(added(method("learned_2d", resize=how), a, ctx))
        for how in typing.get_args(Resize)
    }


@checker
@compiled
def sincos_2d(s, a):
    ctx = on_grid(s["grid"], s["width"])
    return {
        source: added(method("sincos_2d", base=s["base"], frequencies=source), {}, ctx)
        for source in ("mae", "big_vision")
    }


@checker
@compiled
def rope_axial(s, a):
    return turned(method("rope_axial", base=s["base"]), {}, s, a)


@checker
@compiled
def rope_mixed(s, a):
    """The file has the column's frequencies first."""
    untilted = tilted_frequencies(np.zeros(1), s["head_dim"], s["base"])
    results = turned(method("rope_mixed", base=s["base"]), {"frequencies": a["freqs"][::-1]}, s, a)
    return results | {"init_freqs_at_angle_zero": untilted[::-1, 0]}


@checker
@compiled
def alibi_2d(s, a):
    ctx = on_grid(s["grid"], s["num_heads"], s["num_heads"])
    return {"bias": method("alibi_2d").bias({}, None, None, ctx)}


@checker
@compiled
def rope_normalized(s, a):
    return turned(method("rope_normalized", base=s["base"], span=s["span"]), {}, s, a)


@checker
@compiled
def swin(s, a):
    ctx = on_grid(s["grid"], s["num_heads"], s["num_heads"])
    offsets = [2 * side - 1 for side in s["grid"]]
    bias = method("swin").bias({"table": a["table"].reshape(*offsets, -1)}, None, None, ctx)
    return {"index": entry_of(ctx.distance, offsets), "bias": bias}


@checker
@compiled
def irpe(s, a):
    options = {name: s[name] for name in ("mapping", "mode", "on", "ratio", "shared_heads")}
    encoding, (q, k, v) = method("irpe", **options), by_token(a["q"], a["k"], a["v"])
    ctx = on_grid(s["grid"], q[0].size, len(a["q"]), class_token=bool(s["class_tokens"]))
    fresh = encoding.init_layer(None, ctx.dims)
    params = {name: a[f"table_{name[0]}"] for name in fresh}
    assert all(params[name].shape == fresh[name].shape for name in fresh)
    return {
        "index": encoding.buckets(ctx.distance, ctx),
        "out": attend(encoding, params, q, k, v, ctx).out.swapaxes(0, 1),
        "piecewise_minus20_to_20": piecewise(jnp.arange(-20.0, 21), s["ratio"]),
    }


@checker
@compiled
def gta(s, a):
    encoding = method("gta", max_frequency=s["max_freq"], values=s["transform_values"])
    q, k, v = by_token(a["q"], a["k"], a["v"])
    assert q.shape[-1] == 4 * s["num_freqs"]
    ctx = on_grid(s["grid"], q[0].size, len(a["q"]))
    return {"out": attend(encoding, {}, q, k, v, ctx).out.swapaxes(0, 1)}


@checker
def grouped_sincos(s, a):
    encoding, grid = (
        method("grouped_sincos", group_width=s["group_width"]),
        [s["groups"], *s["grid"]],
    )
    table = np.asarray(jax.jit(lambda: added(encoding, {}, on_grid(grid, s["width"])))())
    spatial, group = np.split(table.reshape(s["groups"], -1, s["width"]), [-s["group_width"]], -1)
    assert (spatial == spatial[:1]).all() and (group == group[:, :1]).all()
    return {"spatial": spatial[0], "group": group[:, 0]}
