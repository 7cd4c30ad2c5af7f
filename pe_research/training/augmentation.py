"""DeiT III's augmentation (Touvron et al. 2022, arXiv:2204.07118), which RoPE-ViT trains with.

Crops and colours follow torchvision, and are made on the host. Mixing follows timm's mode "batch",
and is done on the device.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped, UInt8
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from pe_research.core import UsageError, derive
from pe_research.core.resolution import Shape, shape_of
from pe_research.kinds import AUGMENTATIONS
from pe_research.tasks.image_task import ImageTask, Labelled, Picture, View, generator, resized
from pe_research.tasks.vision.data.index import in_blocks
from pe_research.training.settings import TrainSettings

_CROP_ATTEMPTS = 10
_JITTERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


def check_augmentation(task: ImageTask, train: TrainSettings) -> None:
    given = {f"train.{name}" for name in train.changed()}
    asked = sorted(given & AUGMENTATIONS)
    if asked and not task.augmentable:
        raise UsageError(
            f"Augmentation would make the labels of {task.name} wrong. Remove {', '.join(asked)}."
        )
    if train.crop >= min(shape_of(train.resolution)):
        raise UsageError("train.crop could move the whole image out of sight. Lower it.")
    if "train.max_crop_aspect" in given and train.min_crop_area is None:
        raise UsageError("train.max_crop_aspect has no effect. Set train.min_crop_area too.")
    if train.augment_repeats > 1 and not asked:
        raise UsageError(
            "train.augment_repeats would give identical copies. Remove it, or add an augmentation "
            "such as train.min_crop_area."
        )
    if (train.mixup or train.cutmix) and train.batch_size <= train.augment_repeats:
        raise UsageError(
            "train.mixup and train.cutmix need two different images in each batch. Raise "
            f"train.batch_size above {train.augment_repeats}."
        )
    recolours = train.three_augment or train.color_jitter
    if recolours and (task.dtype != np.uint8 or task.channels not in (1, 3)):
        raise UsageError(
            "train.three_augment and train.color_jitter need grey or RGB images of 8 bits, which "
            f"those of {task.spec} are not. Remove them."
        )


def training_images(
    task: ImageTask, train: TrainSettings, seed: int, first: int, count: int, view: View
) -> Labelled:
    """Cropped and recoloured. Each example's draws come from the seed and its number alone."""
    numbers = (first + np.arange(count)) // train.augment_repeats
    places = numbers - numbers[0]
    wanted = seed, int(numbers[0]), int(places[-1]) + 1, view
    if train.min_crop_area is not None:
        images_at, labels = task.originals(*wanted)
    else:
        images, labels = task.batch("train", *wanted)
        if not (train.three_augment or train.color_jitter):
            return Labelled(images[places], labels[places])
        images_at = images.__getitem__

    def augmented(image: Picture, number: int) -> Picture:
        if train.min_crop_area is not None:
            limits = train.min_crop_area, train.max_crop_aspect
            box = crop_box(generator("crop", seed, number), image.shape[:2], *limits)
            image = resized(image[box], view.trained, Image.Resampling.BICUBIC)
        if train.three_augment or train.color_jitter:
            image = recoloured(generator("colour", seed, number), image, train)
        return image

    def with_repeats(block: list[int]) -> list[Picture]:
        return [
            augmented(image, first + slot)
            for place, image in zip(block, images_at(block), strict=True)
            for slot in np.flatnonzero(places == place).tolist()
        ]

    blocks = in_blocks(with_repeats, range(len(labels)))
    return Labelled(np.stack([image for block in blocks for image in block]), labels[places])


def crop_box(
    random: np.random.Generator, shape: Shape, min_area: float, max_aspect: float
) -> tuple[slice, slice]:
    """The rows and columns of a crop whose area is uniform and whose aspect is log-uniform.

    A crop that does not fit is drawn again. If none does, it is the largest allowed in the centre.
    """
    height, width = shape
    for _ in range(_CROP_ATTEMPTS):
        area = height * width * random.uniform(min_area, 1)
        aspect = max_aspect ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = random.integers([height - rows + 1, width - columns + 1]).tolist()
            break
    else:
        rows, columns = (min(a, round(b * max_aspect)) for a, b in (shape, shape[::-1]))
        top, left = (height - rows) // 2, (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


def recoloured(
    random: np.random.Generator, pixels: UInt8[np.ndarray, "h w C"], train: TrainSettings
) -> UInt8[np.ndarray, "h w C"]:
    """Grey, solarized or blurred; then with brightness, contrast and saturation in any order."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if train.three_augment:
        match random.integers(3):
            case 0:
                image = image.convert("L").convert(image.mode)
            case 1:
                image = ImageOps.solarize(image)
            case _:
                image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
    if jitter := train.color_jitter:
        for number in random.permutation(len(_JITTERS)):
            image = _JITTERS[number](image).enhance(random.uniform(1 - jitter, 1 + jitter))
    return np.asarray(image).reshape(pixels.shape)


def partner_share(
    key: PRNGKeyArray, shape: Shape, mixup: float, cutmix: float
) -> Float[Array, "height width"]:
    """How much of each pixel comes from the other image: all alike, or all of those in a box."""

    def blend() -> Array:
        return jnp.full(shape, jax.random.beta(derive(key, "mixup"), mixup, mixup))

    def box() -> Array:
        """Its centre is uniform, so the image's edges may cut it."""
        side, sizes = jnp.sqrt(jax.random.beta(derive(key, "cutmix"), cutmix, cutmix)), np.r_[shape]
        centre = jax.random.randint(derive(key, "centre"), (2,), 0, sizes)
        offsets, half = np.moveaxis(np.indices(shape), 0, -1) - centre, sizes * side // 2
        return ((offsets >= -half) & (offsets < half)).all(-1).astype(jnp.float32)

    if mixup and cutmix:
        return jnp.where(jax.random.bernoulli(derive(key, "either")), box(), blend())
    return blend() if mixup else box()


def mixed(batch: Shaped[Array, "B *S"], share: Float[Array, "..."]) -> Float[Array, "B *S"]:
    """Each row's partner is its counterpart in the reversed batch."""
    return (1 - share) * batch + share * batch[::-1]
