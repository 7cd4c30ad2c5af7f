import numpy as np
from segments import mixed_context

from checkers import checker, method
from pe_research.encodings.multimodal.segments import Clips


def turned(name, a, **options):
    q = a["q"].swapaxes(0, 1)
    encoding, ctx = method(name, **options), mixed_context(a["segments"], *q.shape[1:])
    return {
        "position_ids": encoding.ids(Clips.of(ctx), ctx).T,
        "q_rot": encoding.qkv({}, q, q, q, ctx)[0].swapaxes(0, 1),
    }


def positions(encoding, segments):
    return encoding.locate({}, mixed_context(segments), 0).keys.pos[:, 0]


@checker
def mrope(s, a):
    return turned("mrope", a, **s)


@checker
def mrope_interleaved(s, a):
    return turned("mrope_interleaved", a, **s)


@checker
def mhrope(s, a):
    options = {"base": s["base"], "spatial_reset": s["spatial_reset"]}
    return turned("mhrope", a, heads=s["heads_per_axis"], **options)


@checker
def hope(s, a):
    return turned("hope", a, **s)


@checker
def vrope(s, a):
    encoding, ctx = method("vrope"), mixed_context(a["segments"], 1, 2 * s["num_pairs"])
    angles = encoding.angles(encoding.ids(Clips.of(ctx), ctx), ctx.dims)
    return {"position_ids": (angles / encoding.angles(np.ones((1, 4)), ctx.dims))[:, 0]}


@checker
def v2pe(s, a):
    return {"position_ids": positions(method("v2pe", **s), a["segments"])}


@checker
def rope_dhr(s, a):
    (down, across), n = s["tiles"], s["tile_side"]
    images = [{"kind": "image", "grid": [1, *sides]} for sides in [(down * n, across * n), (n, n)]]
    text = {"kind": "text", "length": s["start"]}
    ids = positions(method("rope_dhr", tile_side=n), [text, *images])[s["start"] :]
    tiles = ids[: -n * n].reshape(down, n, across, n).swapaxes(1, 2)
    return {"tile_ids": tiles, "thumbnail_ids": ids[-n * n :].reshape(n, n)}


@checker
def cca(s, a):
    ids = positions(method("cca"), [{"kind": "image", "grid": [1, *s["grid"]]}])
    return {"ring": ids.reshape(s["grid"])}
