import jax
import jax.numpy as jnp

from checkers import by_token, checker, context, method, weights_and_out
from pe_research.core import Context, Dims, attend
from pe_research.encodings.contextual import seqpe_encoder
from pe_research.encodings.contextual.fox import Fox
from pe_research.encodings.contextual.path import Path as PathEncoding


@checker
def cope(s, a):
    encoding = method("cope", num_positions=s["num_positions"], scaled=s["scale_position_term"])
    return weights_and_out(encoding, {"table": a["table"]}, a, causal=True)


@checker
def path(s, a):
    class GivenTransitions(PathEncoding):
        def transitions(self, params, ctx):
            w, beta, log_forget = by_token(a["w"], a["beta"], a["log_f"])
            return w, beta, log_forget if self.forget_gate else None

    return weights_and_out(GivenTransitions(forget_gate=s["forget_gate"]), {}, a, causal=True)


@checker
def tape(s, a):
    """The authors' Llama block, with our hooks in it."""

    def norm(x, scale):
        return scale * x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + s["norm_eps"])

    encoding = method("tape", hidden=a["pos_gate"].shape[1])
    params = {name: a[f"pos_{name}"] for name in ("gate", "up", "down")}
    params["attention_gain"] = a["head_mix"].sum(1)
    x = a["x"]
    q, k, v = ((norm(x, a["norm1"]) @ a[f"w_{n}"]).reshape(len(x), s["heads"], -1) for n in "qkv")
    ctx = context(k, True).with_keys(state=jnp.concatenate(by_token(a["cos"], a["sin"]), -1))
    attended = attend(encoding, params, q, k, v, ctx)
    x = x + attended.out.reshape(len(x), -1) @ a["w_o"]
    h = norm(x, a["norm2"])
    mlp = (jax.nn.silu(h @ a["mlp_gate"]) * (h @ a["mlp_up"])) @ a["mlp_down"]
    cos, sin = by_token(*jnp.split(encoding.update_state(params, attended.state, mlp, ctx), 2, -1))
    return {"x_out": x + mlp, "cos_out": cos, "sin_out": sin}


@checker
def cable(s, a):
    names = [name for name in ("step", "weight") if f"w_{name}" in a]
    params = {n: a[f"w_{n}"] for n in names} | {f"{n}_bias": a[f"b_{n}"] for n in names}
    k = jnp.zeros((len(a["x"]), len(a["b_step"]), 1))
    ctx = context(k, s["causal"]).with_keys(x=a["x"])
    bias = method("cable", variant=s["variant"]).bias(params, k, k, ctx)
    return {"bias": jnp.where(ctx.visible, bias, jnp.nan)}


@checker
def fox(s, a):
    class GivenGates(Fox):
        def log_gates(self, params, x):
            return a["log_f"]

    return weights_and_out(GivenGates(), {}, a, causal=True)


@checker
def stick_breaking(s, a):
    encoding = method("stick_breaking", include_self=s["include_self"], remainder=False)
    results = weights_and_out(encoding, {}, a, causal=True)
    ones = jnp.ones_like(a["v"]).swapaxes(0, 1)
    ctx = context(ones, True, a["q"].shape[1])
    left = method("stick_breaking").mix({}, results["weights"], ones, ctx)
    return results | {"remainder": left[..., 0].T}


@checker
def tra(s, a):
    q, k, v = by_token(a["q"], a["k"], a["v"])
    params = {"decay": a["w_gate"], "decay_bias": a["b_gate"]}
    ctx = context(k, True, len(q)).with_keys(x=a["x"])
    out = attend(method("tra", epsilon=s["norm_eps"]), params, q, k, v, ctx).out
    return {"out": out.swapaxes(0, 1)}


@checker
def positional_attention(s, a):
    """Any features of positions, times the projections, are tables for one-hot positions."""
    size, width = a["pos"].shape
    params = {
        "query": a["pos"] @ a["w_q"].reshape(width, -1),
        "key": a["pos"] @ a["w_k"].reshape(width, -1),
        "query_bias": a["b_q"].ravel(),
    }
    encoding = method("positional_attention", max_position=size, width=width)
    return weights_and_out(encoding, params, a | {"q": a["v"], "k": a["v"]}, s["causal"])


@checker
def bipe(s, a):
    options = {name: s[name] for name in ("separators", "max_intra", "slope_multiplier")}
    encoding = method("bipe", between="alibi", **options)
    params = {"table": jnp.arange(s["max_intra"], dtype=float)[:, None]}

    @jax.jit
    def read(tokens):
        k = jnp.zeros((len(tokens), s["heads"], 1))
        ctx = context(k, True).with_keys(ids=tokens)
        return encoding.embed(params, k[:, 0], ctx)[:, 0], -encoding.bias({}, k, k, ctx)[..., 0]

    slopes = read(jnp.full(2, s["separators"][0]))[1][:, 1]
    intra, from_first = jax.vmap(read)(a["tokens"])
    return {"intra": intra, "segment": from_first[:, 0] / slopes[0], "slopes": slopes}


@checker
def seqpe(s, a):
    return jax.jit(lambda a: seqpe_part(s, a))(a)


def seqpe_part(s, a):
    heads = s["heads"]
    if s["part"] == "losses":
        picking = a["pivot"], a["candidates"], a["nearest"]
        return {
            "distance_loss": seqpe_encoder.distance_loss(*picking, heads),
            "transfer_loss": seqpe_encoder.transfer_loss(a["teacher"], a["student"], heads),
        }
    params = {n: a[f"{n}_table"] for n in ("digit", "slot", "axis") if f"{n}_table" in a}
    params["summary"] = a["summary"]
    maps = {"qkv0": "qkv", "merge0": "o", "up0": "fc1", "down0": "fc2", "out": "out"}
    for ours, theirs in maps.items():
        params |= {ours: a[f"w_{theirs}"], f"{ours}_bias": a[f"b_{theirs}"]}
    for n, ours in enumerate(["attention_norm0", "mlp_norm0", "final_norm"], 1):
        params |= {ours: a[f"norm{n}_gain"], f"{ours}_bias": a[f"norm{n}_bias"]}
    pos = a["positions"]
    if s["norm_eps"] != 1e-5:  # The method has no option for it.
        sizes = s["digits"], s["layers"], heads, s["norm_eps"]
        return {"embedding": seqpe_encoder.encode(params, pos, *sizes)}
    ctx = Context.at(pos, Dims(width=len(a["summary"]), heads=heads, axes=pos.shape[1]))
    state = method("seqpe", digits=s["digits"], depth=s["layers"]).start_state(params, ctx)
    return {"embedding": state.reshape(len(pos), -1)}
