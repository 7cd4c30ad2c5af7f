"""A language model on random tokens, which needs no corpus."""

import dataclasses

import numpy as np

from pe_research.encodings import parse_encoding
from pe_research.models import ModelSettings
from pe_research.tasks import TextTask
from pe_research.training.modalities import make_recipe
from pe_research.training.settings import TrainSettings

STREAMS = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class Noise(TextTask):
    """Each stream has ids of its own: 0 to 3, 4 to 7, and 8 to 11."""

    name = "noise"
    token_bytes = np.array([1, 2, 3] * 4 + [1])
    ends_sentence = np.arange(13) == 2

    size: int = 200

    def tokens(self, stream):
        number = STREAMS.index(stream)
        return 4 * number + np.random.default_rng(number).integers(4, size=self.size)


def recipe_of(encoding="alibi", task=None, train=(), **model):
    small = {"kind": "decoder", "layers": 1, "width": 16, "heads": 2, "dropout": 0.0}
    return make_recipe(
        task or Noise(),
        parse_encoding(encoding),
        ModelSettings(**small | model),
        TrainSettings(**{"max_length": 8, "batch_size": 4} | dict(train)),
    )
