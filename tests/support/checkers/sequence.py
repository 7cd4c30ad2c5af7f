import dataclasses

import jax.numpy as jnp
import numpy as np

from checkers import by_token, checker, context, embedded, method, weights_and_out
from pe_research.core import Context, Dims
from pe_research.encodings.sequence.alibi import slopes
from pe_research.encodings.sequence.shortformer import Shortformer
from pe_research.encodings.sequence.t5 import bucket


def bias_of(encoding, params, length, heads, causal=True, masked=True):
    k = jnp.zeros((length, heads, 2))
    ctx = context(k, causal)
    bias = encoding.bias(params, k, k, ctx)
    return jnp.where(ctx.visible, bias, np.nan) if masked else bias


def turned(encoding, params, a):
    """`x` through a method that treats queries and keys alike, and leaves values alone."""
    (x,) = by_token(a["x"])
    q, k, v = encoding.qkv(params, x, x, x, context(x, False, positions=a.get("positions")))
    np.testing.assert_array_equal(q, k)
    np.testing.assert_array_equal(v, x)
    return q.swapaxes(0, 1)


@checker
def sinusoidal(s, a):
    encoding = method("sinusoidal", layout=s["layout"], base=s["base"])
    zeros = jnp.zeros((len(a["positions"]), s["dim"]))
    return {"table": embedded(encoding, {}, a["positions"], zeros)}


@checker
def learned(s, a):
    encoding = method("learned", max_position=s["max_len"])
    return {"out": embedded(encoding, {"table": a["table"]}, a["positions"], a["x"])}


@checker
def rope(s, a):
    encoding = method("rope", layout=s["layout"], base=s["base"], rotary_width=s["rotary_dim"])
    return {"out": turned(encoding, {}, a)}


@checker
def alibi(s, a):
    k = jnp.zeros((s["k_len"], s["heads"], 1))
    bias = method("alibi").bias({}, k[-s["q_len"] :], k, context(k, False, s["q_len"]))
    return {"slopes": slopes(s["heads"]), "bias": bias}


@checker
def transformer_xl(s, a):
    params = {"projection": a["w_r"].reshape(-1, *a["u"].shape), "u": a["u"], "w": a["w"]}
    encoding = method("transformer_xl", max_distance=s["max_distance"])
    return weights_and_out(encoding, params, a, causal=True)


@checker
def shaw(s, a):
    params = {"keys": a["table_k"], "values": a["table_v"]}
    return weights_and_out(method("shaw", clip=s["clip"]), params, a, s["causal"])


@checker
def t5(s, a):
    sizes, causal = (s["num_buckets"], s["max_distance"]), not s["bidirectional"]
    encoding = method("t5", buckets=sizes[0], max_distance=sizes[1])
    return {
        "buckets": bucket(-a["offsets"].astype(jnp.float32), *sizes, causal),
        "bias": bias_of(encoding, a, s["length"], s["heads"], causal, masked=False),
    }


@checker
def huang(s, a):
    assert s["variant"] == 4
    return weights_and_out(method("huang", clip=s["clip"]), a, a, causal=False)


@checker
def p_rope(s, a):
    encoding = method("p_rope", fraction=s["fraction"], base=s["base"], layout=s["layout"])
    frequencies = encoding.angles(jnp.ones(1), a["x"].shape[-1])[0, 0]
    return {"frequencies": frequencies, "out": turned(encoding, {}, a)}


@checker
def xpos(s, a):
    encoding = method("xpos", base=s["base"], scale_base=s["scale_base"], gamma=s["gamma"])
    q, k = by_token(a["q"], a["k"])
    plain = encoding.qkv({}, q, k, k, context(k, True))[:2]
    # The file counts the scale from `centre`, but the angle from 0.
    centred = context(k, True, positions=np.arange(len(k)) - s["centre"])
    rotary, centre = method("rope", base=s["base"]), jnp.full(len(k), s["centre"])
    q, k = by_token(*(rotary.rotate(x, centre) for x in encoding.qkv({}, q, k, k, centred)[:2]))
    return {"q_out": q, "k_out": k, "dots": jnp.einsum("qhd,khd->hqk", *plain)}


@checker
def shortformer(s, a):
    @dataclasses.dataclass(frozen=True)
    class GivenTable(Shortformer):
        def table(self, pos, width):
            return a["table"][pos.astype(int)]

    rows, width = a["x"].shape
    whole = jnp.concatenate([a["cache"].reshape(-1, width), a["x"]])
    ctx = Context.at(np.arange(len(whole)), Dims(width=width, heads=1), layer=0)
    return {
        "q_in": GivenTable().qk_input({}, a["x"], ctx.rows(s["memory"], rows)),
        "k_in": GivenTable().qk_input({}, whole, ctx),
        "v_in": whole,  # No hook comes before the values' projection.
    }


@checker
def kerple(s, a):
    encoding = method("kerple", variant=s["variant"], floor=s["floor"])
    return {"bias": bias_of(encoding, a, s["length"], len(a["a"]))}


@checker
def sandwich(s, a):
    options = {"base": s["base"], "first_index": s["first_index"]}
    encoding = method("sandwich", sinusoid_width=s["sinusoid_dim"], **options)
    return {"bias": bias_of(encoding, {}, s["length"], s["heads"])}


@checker
def fire(s, a):
    encoding = method("fire", hidden=len(a["b1"]), threshold=s["threshold_init"], eps=s["eps"])
    params = a | {"w1": a["w1"][0], "multiplier": a["threshold_multiplier"]}
    return {"bias": bias_of(encoding, params, s["length"], len(a["b2"]))}


@checker
def convergent(s, a):
    encoding = method("convergent", variant=s["variant"], slopes=a["slopes"].tolist())
    return {"bias": bias_of(encoding, {}, s["length"], len(a["slopes"]))}


@checker
def bam(s, a):
    encoding = method("bam", learn_location=True, eps=s["eps"])
    scaled = dataclasses.replace(encoding, ssmax="all" if s["ssmax_scales_bias"] else "content")
    heads, length, _ = a["k"].shape
    bias = bias_of(encoding, a, length, heads, masked=False)
    return {"bias": bias, **weights_and_out(scaled, a, a, causal=True)}


@checker
def fope(s, a):
    heads, _, width = a["x"].shape
    encoding = method(
        "fope",
        base=s["base"],
        train_length=s["train_length"],
        frequency_width=s["frequency_dim"],
        idle={(1, 1): "doubled", (0, 1): "unchanged"}[s["idle_sin"], s["idle_cos"]],
    )
    dims = Dims(width=heads * width, heads=heads)
    assert a["sin_coef"].shape[-1] == encoding.mixed_pairs(dims)
    return {"frequencies": encoding.frequencies(dims), "out": turned(encoding, a, a)}
