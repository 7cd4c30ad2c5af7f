import jax.numpy as jnp
import numpy as np

from checkers import by_token, checker, context, method
from pe_research.core import Context, Dims, attend
from pe_research.encodings.vision.hilbert import hilbert_order
from pe_research.encodings.vision.lrpe import modulate


@checker
def peg(s, a):
    dims = Dims(width=a["x"].shape[1], heads=1, layers=2, axes=2)
    coords = np.indices(s["grid"]).reshape(2, -1).T
    ctx = Context.at(coords, dims, grid=tuple(s["grid"]), layer=1)
    return {"y": method("peg").block({"kernel": a["kernel"], "bias": a["bias"]}, a["x"], ctx)}


@checker
def lepe(s, a):
    """Each of CSWin's windows is a grid of its own."""
    (rows, columns), out = s["window"], np.zeros(a["v"].shape)
    dims = Dims(width=out.shape[1], heads=s["num_heads"], axes=2)
    ctx = Context.on_grid((rows, columns), dims, layer=0)
    slots = np.arange(len(out)).reshape(-1, rows, s["grid"][1] // columns, columns)
    for window in slots.swapaxes(1, 2).reshape(-1, rows * columns):
        q, k, v = (a[name][window].reshape(len(window), dims.heads, -1) for name in "qkv")
        out[window] = attend(method("lepe"), a, q, k, v, ctx).out.reshape(len(window), -1)
    return {"out": out}


@checker
def loope(s, a):
    return {"order": hilbert_order(*s["grid"])}


@checker
def learnable_fourier(s, a):
    options = {"groups": s["groups"], "features": s["fourier_dim"], "hidden": len(a["b1"])}
    coords = a["positions"].reshape(len(a["positions"]), -1)
    dims = Dims(width=s["groups"] * len(a["b2"]), heads=1, axes=coords.shape[1])
    params, x = a | {"frequencies": a["w_r"]}, jnp.zeros((len(coords), dims.width))
    return {"pe": method("learnable_fourier", **options).embed(params, x, Context.at(coords, dims))}


@checker
def lrpe(s, a):
    (x,) = by_token(a["x"])
    grid = np.indices(s["grid"]).reshape(len(s["grid"]), -1).T
    ctx = context(x, False, positions=np.pad(grid, ((s["class_tokens"], 0), (0, 0))))
    y = modulate(x, ctx.keys.pos, a["theta"])
    product = jnp.einsum("qhd,khd->hqk", y, y) / np.sqrt(x.shape[-1])
    np.testing.assert_allclose(method("lrpe").dot(a, x, x, ctx), product, rtol=1e-5, atol=1e-5)
    return {"y": y.swapaxes(0, 1)}


@checker
def aft(s, a):
    encoding = method("aft", max_position=len(a["w"]), window=s["window"])
    q, k, v = (a[name][:, None] for name in "qkv")
    return {"out": attend(encoding, a, q, k, v, context(k, False)).out[:, 0]}
