"""Small decoders on bare ids, with weights that depend only on their names."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

from pe_research.core import Context, make_key
from pe_research.encodings import parse_encoding
from pe_research.models import ModelSettings, build_model

VOCAB = 11


def decoder(encoding="none", **settings):
    sizes = {"kind": "decoder", "layers": 2, "width": 12, "heads": 2, "dropout": 0.0}
    settings = ModelSettings(**(sizes | settings))
    return build_model(settings, parse_encoding(encoding), VOCAB - 1, VOCAB - 1)


def named(weights):
    leaves = jax.tree.leaves_with_path(weights)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): a for path, a in leaves}


def shapes_of(model):
    return {name: a.shape for name, a in named(jax.eval_shape(model.init, make_key(0))).items()}


def drawn(model):
    def draw(path, like):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        shape = (*like.shape[:-1], VOCAB) if name.startswith("head/") else like.shape
        values = 0.3 * np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        # A recurrent state should last long enough to cross a chunk.
        values += name.endswith("scale") - 2 * name.endswith("decay_bias")
        return values[..., : like.shape[-1]].astype(np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, make_key(0)))


def context(model, ids, **fields):
    ctx = Context.at(jnp.arange(len(ids)), model.dims, key=make_key(0))
    return ctx.with_keys(ids=jnp.asarray(ids)).replace(**fields)


def logits_of(model, weights, ids, **fields):
    def logits(weights, ids):
        return model.network.apply({"params": weights}, context(model, ids, **fields))[0]

    return np.asarray(jax.jit(logits)(weights, np.asarray(ids)))
