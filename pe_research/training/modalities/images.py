"""Images for a ViT: read on the host, then cropped, flipped and cut into patches on the device."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, UInt8

from pe_research.core import Example, Setup, UsageError, derive, make_key
from pe_research.core.resolution import Resolution, shape_of
from pe_research.models import Model, ViT
from pe_research.tasks import ImageTask, View
from pe_research.tasks.image_task import Growth
from pe_research.training.data import example_keys, per_example
from pe_research.training.devices import Placement
from pe_research.training.feeds import (
    CHUNK_STEPS,
    SPLITS,
    Feed,
    Place,
    cached_by_task,
    jit_batches,
    jit_chunks,
)
from pe_research.training.recipe import InputSize, Prompt, Recipe
from pe_research.training.settings import EvalSettings, TrainSettings

_CHUNK_BYTES = 2**26  # Large images come in chunks of fewer steps.

Image = UInt8[Array, "height width channels"]


def patches_of(image: Image, patch: int) -> UInt8[Array, "rows columns F"]:
    rows, columns = image.shape[0] // patch, image.shape[1] // patch
    return image.reshape(rows, patch, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)


@dataclasses.dataclass(frozen=True)
class ImageBatcher:
    view: View
    crop: int = 0
    flip: bool = False

    def augmented(self, key: PRNGKeyArray, image: Image) -> Image:
        """A crop of the image's own size, after `crop` black pixels are added on each side."""
        if self.crop:
            corner = jax.random.randint(derive(key, "crop"), (2,), 0, 2 * self.crop + 1)
            padded = jnp.pad(image, [(self.crop, self.crop)] * 2 + [(0, 0)])
            image = jax.lax.dynamic_slice(padded, (*corner, 0), image.shape)
        if self.flip:
            image = jnp.where(jax.random.bernoulli(derive(key, "flip")), image[:, ::-1], image)
        return image

    def example(self, key: PRNGKeyArray, image: Image, labels: Int[Array, "R"]) -> Example:
        return Example(
            tokens=labels,
            coords=jnp.zeros((len(labels), 0)),
            scored=jnp.ones(len(labels), bool),
            answer_start=jnp.asarray(0),
            length=jnp.asarray(len(labels)),
            patches=patches_of(self.augmented(key, image), self.view.patch),
        )

    def batch(
        self, key: PRNGKeyArray, images: UInt8[Array, "B height width C"], labels: Int[Array, "B R"]
    ) -> Example:
        keys = example_keys(derive(key, "data"), jnp.arange(len(images)))
        return jax.vmap(self.example, 0, per_example())(keys, images, labels)


@dataclasses.dataclass(frozen=True)
class ImageRecipe(Recipe):
    task: ImageTask

    task_type = ImageTask
    axis = "resolution"
    eval_keys = ("resolutions", "growth")

    @functools.cached_property
    def model(self) -> Model:
        return ViT(
            self.model_settings,
            self.encoding,
            input_vocab=0,
            output_vocab=self.task.output_vocab,
            train_tokens=self.tokens(self.train.resolution),
            pretrain_tokens=self.pretrain_tokens,
            extended_last=self.extended_last,
            train_grid=self.pretrain_grid or self.grid(self.train.resolution),
            channels=self.task.channels,
            labels=self.task.labels,
        )

    @property
    def trained(self) -> Sequence[InputSize]:
        return [self.train.resolution]

    @property
    def chance(self) -> float:
        return self.task.chance_in(self.view(self.train.resolution))

    @property
    def size_multiple(self) -> int:
        return self.model_settings.patch

    @property
    def vocabulary(self) -> list[object]:
        return [*super().vocabulary, self.task.channels, self.task.labels]

    def default_sizes(self, settings: EvalSettings, multiple: int) -> list[Resolution]:
        return settings.default_resolutions(self.train.resolution, multiple)

    def grid(self, resolution: Resolution) -> tuple[int, ...]:
        return tuple(side // self.model_settings.patch for side in shape_of(resolution))

    def tokens(self, size: InputSize) -> int:
        return math.prod(self.grid(size)) + self.model_settings.dims.class_token

    def answer_slots(self, size: InputSize) -> int:
        return self.task.labels

    def last_rows(self, size: InputSize) -> int:
        return self.tokens(size)

    def view(self, resolution: Resolution, growth: Growth = "resize") -> View:
        trained, shown = shape_of(self.train.resolution), shape_of(resolution)
        return View(trained, shown, self.model_settings.patch, growth)

    def eval_modes(self, size: InputSize, settings: EvalSettings) -> list[Growth]:
        """A canvas smaller than the training image would cut something off."""
        view = self.view(size)
        fits = all(side >= trained for side, trained in zip(view.shown, view.trained, strict=True))
        return [growth for growth in settings.growth if fits or growth == "resize"]

    def check_grid(self, resolution: Resolution) -> None:
        grid = self.grid(resolution)
        self.check_encoding(
            Setup(dims=self.model.dims, span=max(grid), grid=grid),
            f"resolution {resolution} has {grid[0]} by {grid[1]} patches",
        )

    def check(self, settings: EvalSettings) -> None:
        patch, train = self.model_settings.patch, self.train
        if (train.crop or train.flip) and not self.task.augmentable:
            raise UsageError(
                f"Crops and flips would make the labels of {self.task.name} wrong. Remove "
                "train.crop and train.flip."
            )
        if train.crop >= min(shape_of(train.resolution)):
            raise UsageError("train.crop could move the whole image out of sight. Lower it.")
        resolutions = [("train.resolution", train.resolution)]
        for key, resolution in resolutions + [
            ("eval.resolutions", r) for r in self.tested(settings)
        ]:
            self.require_few(math.prod(shape_of(resolution)), f"pixels at {resolution}")
            if uneven := [side for side in shape_of(resolution) if side % patch]:
                raise UsageError(
                    f"{key} has {resolution}, which model.patch ({patch}) does not divide. Use a "
                    f"multiple of it, such as {math.ceil(uneven[0] / patch) * patch}."
                )
            if not (growths := self.eval_modes(resolution, settings)):
                raise UsageError(
                    f"A canvas of {resolution} cannot hold images of {train.resolution}. Remove "
                    "it from eval.resolutions, or add 'resize' to eval.growth."
                )
            for growth in growths:
                self.task.check_view(self.view(resolution, growth))
            self.check_grid(resolution)
        for split in settings.splits:
            if (count := self.task.count(split)) is not None and count < settings.examples:
                raise UsageError(
                    f"{self.task.spec} has {count:,} {split} images, and eval.examples asks for "
                    f"{settings.examples:,}. Lower it."
                )

    def check_size(self, size: InputSize) -> None:
        if any(side % self.size_multiple for side in shape_of(size)):
            raise UsageError(
                f"model.patch ({self.size_multiple}) does not divide the resolution {size}. Use a "
                "multiple of it."
            )
        self.task.check_view(self.view(size))
        self.check_grid(size)

    def training_feed(self, placement: Placement) -> Feed:
        return _chunks(self.task, self.view(self.train.resolution), self.train, placement)

    def scoring_feed(
        self, size: InputSize, eval_mode: Growth, batch_size: int, placement: Placement
    ) -> Feed:
        return _batches(self.task, self.view(size, eval_mode), batch_size, placement)

    def validation_batch(self, size: InputSize, count: int) -> Example:
        view, count = self.view(size), min(count, self.task.count("validation") or count)
        images, labels = self.task.batch("validation", 0, 0, count, view)
        return jax.jit(ImageBatcher(view).batch)(make_key(0), images, labels.astype(np.int32))

    def probe_batch(self, size: InputSize) -> Example:
        """Noise, so that a change in the data is told from one in the model."""
        view, shape = self.view(size), (1, *shape_of(size), self.task.channels)
        image = np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8)
        labels = np.zeros((1, self.task.labels), np.int32)
        return jax.jit(ImageBatcher(view).batch)(make_key(0), image, labels)

    def shuffled(self, batch: Example) -> Example:
        """A centred object would give position away, so patches are drawn from the batch's."""
        patches = np.asarray(batch.patches)
        pool = patches.reshape(-1, patches.shape[-1])
        drawn: Any = pool[np.random.default_rng(0).integers(len(pool), size=patches.shape[:-1])]
        return dataclasses.replace(batch, patches=drawn)

    def example_of(self, prompt: Prompt, answer: Sequence[int], blanks: int) -> tuple[Example, int]:
        pixels, task, patch = np.asarray(prompt), self.task, self.model_settings.patch
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        is_image = pixels.dtype == np.uint8 and pixels.shape[2:] == (task.channels,) and pixels.size
        if not is_image or pixels.shape[0] % patch or pixels.shape[1] % patch:
            raise UsageError(
                f"Give one uint8 image of shape (height, width, {task.channels}), whose sides are "
                f"multiples of {patch}. This is {pixels.dtype} of shape {pixels.shape}."
            )
        resolution = f"{pixels.shape[0]}x{pixels.shape[1]}"
        self.check_grid(resolution)
        batcher = ImageBatcher(self.view(resolution))
        return batcher.example(make_key(0), jnp.asarray(pixels), jnp.zeros(task.labels, int)), 0


@cached_by_task
def _chunks(task: ImageTask, view: View, train: TrainSettings, placement: Placement) -> Feed:
    batcher, size = ImageBatcher(view, train.crop, train.flip), train.batch_size
    batches = (placement.size, size, *view.shown, task.channels)
    steps = max(1, min(CHUNK_STEPS, _CHUNK_BYTES // (placement.together * math.prod(batches))))
    sharding = placement.sharding(None, "run", "batch")
    loaded = (
        jax.ShapeDtypeStruct((steps, *batches), np.uint8, sharding=sharding),
        jax.ShapeDtypeStruct((steps, *batches[:2], task.labels), np.int32, sharding=sharding),
    )

    def prepare(seeds: Int[Array, "P"], first: Int[Array, ""], *data: Array) -> Any:
        def one(seed: Array, step: Array, images: Array, labels: Array) -> Example:
            return batcher.batch(make_key(seed, "train", step), images, labels)

        members = jax.vmap(one, (0, None, 0, 0), per_example())
        return jax.vmap(members, (None, 0, 0, 0))(seeds, first + jnp.arange(steps), *data)

    program = jit_chunks(prepare, placement)

    def make(seeds: Int[Array, "P"], first: int, stop: int) -> Any:
        images, labels = (np.zeros(array.shape, array.dtype) for array in loaded)
        on_host = np.asarray(seeds)
        for seed in set(on_host.tolist()):
            for step in range(first, stop):
                slots = step - first, on_host == seed
                images[slots], labels[slots] = task.batch("train", seed, step * size, size, view)
        return program(seeds, np.int32(first), *jax.device_put((images, labels), sharding))

    seeds = placement.abstract(np.zeros(1, np.int32))
    return Feed(make, program.eval_shape(seeds, np.int32(0), *loaded))


@cached_by_task
def _batches(task: ImageTask, view: View, size: int, placement: Placement) -> Feed:
    batcher = ImageBatcher(view)
    program = jit_batches(lambda *data: batcher.batch(make_key(0), *data), placement)

    def make(place: Place) -> Example:
        seed, split, _, first = place.tolist()
        images, labels = task.batch(SPLITS[split], seed, first, size, view)
        return program(images, labels.astype(np.int32))

    images = jax.ShapeDtypeStruct((size, *view.shown, task.channels), np.uint8)
    labels = jax.ShapeDtypeStruct((size, task.labels), np.int32)
    return Feed(make, program.eval_shape(images, labels))
