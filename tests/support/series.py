"""A plug-in with a modality of its own: series of real numbers, made on the host."""

import dataclasses
import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from pe_research.models.transformer import Transformer
from pe_research.tasks import Task
from pe_research.training.data import unpadded_example
from pe_research.training.host import HostRecipe


@dataclasses.dataclass(frozen=True)
class Trend(Task):
    """Say whether a noisy series of n real numbers rises or falls."""

    name = "trend"
    models = ("encoder",)
    input_vocab, output_vocab = 0, 2


class SeriesTransformer(Transformer):
    def embedded(self, ctx):
        return nn.Dense(self.settings.width, name="input")(ctx.queries.tags["value"][:, None])


class SeriesRecipe(HostRecipe):
    task_type = Trend

    @functools.cached_property
    def model(self):
        tags = (("value", ()),)
        return dataclasses.replace(super().model, module=SeriesTransformer, tag_shapes=tags)

    def load(self, split, seed, first, count, size, eval_mode):
        random = np.random.default_rng([seed, first, *split.encode()])
        rises = random.integers(2, size=(count, 1), dtype=np.int32)
        series = (2 * rises - 1) * np.linspace(-1, 1, size) + random.normal(0, 0.1, (count, size))
        return series.astype(np.float32), rises

    def example(self, series, label):
        tokens, tags = jnp.pad(label, (len(series), 0)), {"value": jnp.pad(series, (0, 1))}
        return unpadded_example(tokens, len(series), tags)
