"""Untrained models to inspect, whose weights a test may set by hand."""

import dataclasses
import functools

import jax
import numpy as np
from tiny import TINY, VIT

from pe_research.core import make_key
from pe_research.core.composition import compose
from pe_research.inspection.diagnostics import DIAGNOSTICS, Subject
from pe_research.inspection.reader import Reader
from pe_research.inspection.trained import TrainedModel
from pe_research.sweep.expansion import expand
from pe_research.training.settings import EvalSettings

SLOPES = np.array([2.0**-4, 2.0**-8])  # ALiBi's, for two heads.

_held_out = functools.cache(lambda recipe, *how: jax.device_get(recipe.validation_batch(*how)))


def model_of(encoding, kind="decoder", **overrides):
    """Pre-norm, of width 16 with two heads. `encoding` is a spec or an `Encoding`."""
    is_spec = isinstance(encoding, str)
    settings = {"encoding": encoding if is_spec else "none", "model.kind": kind}
    settings |= {"model.norm": "pre"} | {k.replace("__", "."): v for k, v in overrides.items()}
    recipe = expand(VIT if kind == "vit" else TINY, settings).runs[0].recipe()
    return model_from(
        recipe if is_spec else dataclasses.replace(recipe, encoding=compose(encoding))
    )


def model_from(recipe):
    """Its weights are NumPy arrays, which need no compiling and can be written to."""
    random = np.random.default_rng(0)

    def drawn(path, like):
        plain = {"scale": 1, "bias": 0}.get(path[-1].key)
        values = random.normal(0, 0.25, like.shape) if plain is None else np.full(like.shape, plain)
        return values.astype(np.float32)

    weights = jax.tree.map_with_path(drawn, jax.eval_shape(recipe.model.init, make_key(0)))
    return TrainedModel(weights, {"model.kind": recipe.model_settings.kind}, recipe, True)


def silenced(model, *names):
    """With these projections of every block set to zero."""
    for layer in range(model._recipe.model_settings.layers):
        for name in names:
            model.weights[f"block{layer}"][name]["kernel"][:] = 0
    return model


def set_vectors(model, layer=0, **vectors):
    """Gives every token the same `query`, `key` or `value`, of shape (heads, head width)."""
    block = model.weights[f"block{layer}"]
    block["norm1"]["scale"][-1], block["norm1"]["bias"][-1] = 0, 1
    for name, vector in vectors.items():
        block[name]["kernel"][:] = 0
        block[name]["kernel"][-1] = np.ravel(vector)
    return model


def subject_of(model, size=None, count=32, **tests):
    recipe = model._recipe
    reader = Reader(recipe, model._model, model.weights, True, size or recipe.trained[-1], count)
    # Examples do not depend on the encoding, and most tests can share the program that draws them.
    settings = dataclasses.replace(recipe.model_settings, layers=1)
    plain = dataclasses.replace(recipe, encoding=compose(), model_settings=settings)
    vars(reader)["examples"] = _held_out(plain, reader.size, count)
    return Subject(reader, EvalSettings(**tests))


def tables(subject, name):
    """What a diagnostic's figures are drawn from, by the end of their names."""
    return {end: chart.table for end, chart in DIAGNOSTICS[name](subject).charts.items()}


def array_of(table, value, *axes):
    """A tidy table's column, with an axis for each of `axes` in rising order. NaN for no row."""
    places = [np.unique(table[axis], return_inverse=True) for axis in axes]
    assert not table.duplicated(list(axes)).any()
    array = np.full([len(labels) for labels, _ in places], np.nan)
    array[tuple(numbers for _, numbers in places)] = table[value]
    return array
