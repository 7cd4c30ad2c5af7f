import jax.numpy as jnp
import numpy as np

from checkers import checker, method
from pe_research.core import Context, Dims
from pe_research.encodings.fields.plucker import point_sinusoid
from pe_research.encodings.sequence.fone import number_features
from pe_research.inspection.diagnostics.fields import stable_rank


def at(points, **fields):
    points = points.reshape(len(points), -1)
    return Context.at(points, Dims(width=points.shape[1], heads=1, axes=points.shape[1]), **fields)


@checker
def fourier(s, a):
    return {
        "gaussian": method("fourier").features({"frequencies": a["B"]}, at(a["x"])),
        "nerf": method("fourier", octaves=s["nerf_octaves"]).features({}, at((a["x"] + 1) / 2)),
    }


@checker
def shifted_basis(s, a):
    encoding = method("shifted_basis", centres=s["num_centres"], sigma=s["sigma"])
    features = np.asarray(encoding.features({}, at(a["x"])), float)
    features /= np.linalg.norm(features, axis=-1).max()  # Ours are divided by a constant.
    return {"features": features, "stable_rank": stable_rank(features)}


@checker
def spder(s, a):
    return {"y": method("spder").activation({}, a["z"], at(a["z"]))}


@checker
def hierarchical(s, a):
    encoding, params = method("hierarchical", cells=1), {"projection": jnp.eye(2)}
    bits = [encoding.block(params, 0, at(a["local"], layer=n)) for n in range(s["levels"])]
    return {"bits": np.stack(bits, 1)}


@checker
def plucker(s, a):
    assert s["base"] == 10_000
    return {"features": point_sinusoid(a["points"], s["features_per_axis"])}


@checker
def fone(s, a):
    places = np.arange(s["int_digits"] + s["frac_digits"])
    whole = np.rint(np.asarray(a["x"], float) * 10 ** s["frac_digits"])
    return {
        "periods": 10.0 ** (places + 1 - s["frac_digits"]),
        "features": number_features(jnp.asarray(whole[:, None] // 10**places % 10), s["width"]),
    }


@checker
def dype(s, a):
    """The grid grows down its rows only, and q is 1 in the first channel of each pair."""
    encoding = method("rope", base=s["base"]) + method("dype", t=s["t"], variant=s["variant"])
    width, trained = s["axis_dim"], (s["train_size"], 1)
    dims = Dims(width=2 * width, heads=1, axes=2, train_grid=trained)
    ctx = Context.at(a["positions"][:, None] * np.array([1, 0]), dims, grid=(s["test_size"], 1))
    q = jnp.broadcast_to(1.0 - jnp.arange(2 * width) % 2, (len(a["positions"]), 1, 2 * width))
    turned = encoding.qkv({}, q, q, q, ctx)[0][:, 0, :width]
    return {"cos": turned[:, 0::2], "sin": turned[:, 1::2]}
