"""One image of the user's, as a field."""

import dataclasses
import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from pe_research.errors import UsageError
from pe_research.tasks.data.files import expanded
from pe_research.tasks.field_task import FieldTask
from pe_research.tasks.image_task import resized
from pe_research.tasks.vision.data.decoding import decode
from pe_research.tasks.vision.data.source import Pixels

_LONGEST = 1024  # The pixels are part of a compiled program.


@dataclasses.dataclass(frozen=True)
class Picture(FieldTask):
    """The image in the file `path`, stretched over the unit square.

    Between its pixels it is bilinear. A side above 1,024 is shrunk to that.
    """

    name = "picture"

    path: str = ""

    @functools.cached_property
    def pixels(self) -> Pixels:
        if not self.path:
            raise UsageError("Name an image file, as in picture(path='photo.png').")
        try:
            pixels = decode(expanded(self.path).read_bytes())
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise UsageError(f"Cannot read {self.path}: {error}. Name an image file.") from None
        return resized(pixels, (min(pixels.shape[0], _LONGEST), min(pixels.shape[1], _LONGEST)))

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1]

    @functools.cached_property
    def fingerprint(self) -> str:
        contents = repr(self.pixels.shape).encode() + self.pixels.tobytes()
        return hashlib.sha256(contents).hexdigest()[:16]

    def value(self, point: Float[Array, "2"]) -> Float[Array, "channels"]:
        pixel = list(point * np.array(self.pixels.shape[:2]) - 0.5)
        planes = jnp.asarray(np.moveaxis(self.pixels, -1, 0) / np.float32(255))
        at = functools.partial(jax.scipy.ndimage.map_coordinates, order=1, mode="nearest")
        return jax.vmap(lambda plane: at(plane, pixel))(planes)
