"""The contract of a task for the ViT: batches of images and labels, made on the host."""

import dataclasses
import functools
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped
from PIL import Image

from pe_research.core.resolution import Shape
from pe_research.tasks.task import Stream, Task

Growth = Literal["resize", "canvas"]


class View(NamedTuple):
    """How images are to be shown. Sizes are in pixels, and the patch divides them."""

    trained: Shape
    shown: Shape
    patch: int
    # With `resize`, objects grow with the image. On a `canvas`, they keep their trained size.
    growth: Growth = "resize"


class Labelled(NamedTuple):
    images: Shaped[np.ndarray, "B height width channels"]  # Of the task's `dtype`.
    labels: Int[np.ndarray, "B labels"]


@dataclasses.dataclass(frozen=True)
class ImageTask(Task):
    """Each image has `labels` labels, each one of `output_vocab` classes.

    A subclass defines `draw` if it makes its pictures, or `batch` if it reads them.
    """

    family = "images"
    models = ("vit",)
    input_vocab = 0
    labels: ClassVar[int] = 1
    augmentable: ClassVar[bool] = False  # Whether crops and flips leave the labels true.

    if TYPE_CHECKING:

        @property
        def channels(self) -> int: ...

    @classmethod
    def declaration_fault(cls) -> str:
        if missing := [name for name in ("channels", "output_vocab") if not hasattr(cls, name)]:
            return f"it must set {' and '.join(missing)}"
        if cls.draw is ImageTask.draw and cls.batch is ImageTask.batch:
            return "it must define `draw` or `batch`"
        return ""

    @property
    def dtype(self) -> type[np.generic]:
        """Of the pixels, which run from 0 to 255. Images of more than 8 bits need float32."""
        return np.uint8

    def check_view(self, view: View) -> None:
        """Raises `UsageError` if the task cannot be shown so."""

    def chance_in(self, view: View) -> float:
        """`chance`, for a task in which that depends on the training resolution."""
        return self.chance

    def count(self, stream: Stream) -> int | None:
        """How many distinct examples there are, or None if there is no end to them."""
        return None

    def draw(self, random: np.random.Generator, count: int, shape: Shape, view: View) -> Labelled:
        """Pictures of `shape`, with objects of the size that they have at `view.trained`."""
        raise NotImplementedError

    def batch(self, stream: Stream, seed: int, first: int, count: int, view: View) -> Labelled:
        """The batch that follows `first` examples of a stream. The arguments alone decide it."""
        random, draw = generator(stream, seed, first), self.serving(stream).draw
        if view.growth == "canvas":
            return draw(random, count, view.shown, view)
        images, labels = draw(random, count, view.trained, view)
        return Labelled(np.stack([resized(image, view.shown) for image in images]), labels)


def generator(stream: Stream, seed: int, first: int) -> np.random.Generator:
    return np.random.default_rng([seed, first, *stream.encode()])


def in_epochs(size: int, seed: int, numbers: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """Which of `size` examples training takes as each of `numbers`. Each epoch has a new order."""
    epochs, places = np.divmod(numbers, size)
    for epoch in set(epochs.tolist()):
        places[epochs == epoch] = _shuffled(size, seed, epoch)[places[epochs == epoch]]
    return places


@functools.lru_cache(maxsize=32)
def _shuffled(size: int, seed: int, epoch: int) -> Int[np.ndarray, "size"]:
    return generator("train", seed, epoch).permutation(size).astype(np.int32)


def resized(
    image: Shaped[np.ndarray, "h w C"], shape: Shape
) -> Shaped[np.ndarray, "height width C"]:
    """Bilinear, and averaged over the pixels that merge if it shrinks."""
    if image.shape[:2] == shape:
        return image
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image, -1, 0))
    scaled = (plane.resize(shape[::-1], Image.Resampling.BILINEAR) for plane in planes)
    return np.stack([np.asarray(plane) for plane in scaled], -1)
