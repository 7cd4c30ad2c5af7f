"""From an image file of any common kind to upright, opaque pixels from 0 to 255."""

import contextlib
import io
import re
from typing import IO, Any, NamedTuple, cast

import numpy as np
from jaxtyping import Shaped
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from pe_research.tasks.vision.data.source import Pixels, Samples

MOST_PIXELS = 2**26

# Pillow knows more, but some are not pictures, and one would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_GREY = 128  # The background. Black drawings and white ones both show on it.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")


class Range(NamedTuple):
    """The samples that are shown as black and as white, in images of more than 8 bits."""

    black: float
    white: float

    @classmethod
    def holding(cls, values: np.ndarray, is_float: bool) -> "Range":
        """Integers are taken to have the fewest bits that hold them, and at least 8."""
        low, high = float(values.min()), float(values.max())
        if is_float:
            return cls(min(low, 0), 1 if 0.5 < high <= 1 or high <= 0 else high)
        return cls(min(low, 0), 2 ** max(8, int(max(high, 0)).bit_length()) - 1)


FULL_RANGES = (Range(0, 65535), Range(0, 1))  # For integers, and for floats.


def opened(file: IO[bytes]) -> ImageFile.ImageFile:
    Image.init()
    try:
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise ValueError("not in a known format, such as JPEG or PNG") from None


def decode(data: bytes) -> Pixels:
    """An image on its own. Those of a data set share their ranges."""
    found = samples(data)
    own = Range.holding(colour(found), is_float=found.dtype.kind == "f")
    return scaled(found, (own, own))


def samples(data: bytes) -> Samples:
    image = opened(io.BytesIO(data))
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels")
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these to white.
        return _finite(np.asarray(_upright(image))[..., None])
    if (deep := _deep_colour(image, data)) is not None:
        return deep
    return _eight_bits(_upright(image))


def packed_floats(data: bytes) -> Samples:
    """TFDS stores the four bytes of each float32 as the channels of an RGBA PNG file."""
    return _finite(np.asarray(opened(io.BytesIO(data))).view("<f4"))


def _finite(values: Samples) -> Samples:
    if not np.isfinite(values).all():
        raise ValueError("it has values that are not finite")
    return values


def _eight_bits(image: Image.Image) -> Samples:
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, (_GREY, _GREY, _GREY, 255))
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode == "L":
        return np.asarray(image)[..., None]
    return _fewest_channels(np.asarray(image.convert("RGB")))


def scaled(found: Samples, ranges: tuple[Range, Range]) -> Pixels:
    """As uint8 if that loses nothing, and otherwise as float32."""
    if found.dtype == np.uint8:
        return found
    black, white = ranges[found.dtype.kind == "f"]
    values = (colour(found).astype(float) - black) * (255 / (white - black))
    if values.shape != found.shape:
        values = _GREY + (values - _GREY) * (found[..., -1:] / 65535)
    values, whole = _fewest_channels(values), _fewest_channels(np.rint(values))
    is_whole = np.allclose(values, whole, rtol=2e-7, atol=0)  # As near as float32 comes.
    return whole.clip(0, 255).astype(np.uint8) if is_whole else values.astype(np.float32)


def colour(found: Samples) -> Samples:
    """Without any alpha."""
    return found[..., :-1] if found.shape[-1] in (2, 4) else found


def _fewest_channels(pixels: Shaped[np.ndarray, "h w C"]) -> Shaped[np.ndarray, "h w c"]:
    return pixels[..., :1] if (pixels[..., 1:] == pixels[..., :1]).all() else pixels


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # Damaged EXIF data, for which Pillow raises many kinds.
        return ImageOps.exif_transpose(image)
    return image


def _deep_colour(image: ImageFile.ImageFile, data: bytes) -> Samples | None:
    """Pillow keeps the high byte of 16-bit colour, or the low one if told the other byte order."""
    if not image.tile:
        return None
    codec, arguments = image.tile[0][0], cast(Any, image.tile[0][3])
    if codec.startswith("ppm") and image.mode == "RGB" and arguments[-1] > 255:
        raise ValueError("a colour PPM file of more than 8 bits is not read; save it as PNG")
    layout = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if not isinstance(layout, str) or not _DEEP_COLOUR.fullmatch(layout):
        return None

    def read_as(other: str) -> Shaped[np.ndarray, "h w C"]:
        again = opened(io.BytesIO(data))
        changed = (other, *arguments[1:]) if isinstance(arguments, tuple) else other
        again.tile = [tile._replace(args=changed) for tile in again.tile]
        return np.asarray(_upright(again))

    if layout.startswith("LA"):  # Its four bytes are those of 8-bit RGBA.
        return read_as("RGBA").view(">u2")
    swapped = layout[:-1] + ("L" if layout.endswith("B") else "B")
    return read_as(layout).astype(np.uint16) << 8 | read_as(swapped)
