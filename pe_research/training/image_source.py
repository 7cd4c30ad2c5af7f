"""What the device does to images from the host: crops and flips them, and cuts patches."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, UInt8

from pe_research.core import Example, derive
from pe_research.tasks import View
from pe_research.training.data import example_keys, per_example

Image = UInt8[Array, "height width channels"]


def patches_of(image: Image, patch: int) -> UInt8[Array, "rows columns F"]:
    rows, columns = image.shape[0] // patch, image.shape[1] // patch
    return image.reshape(rows, patch, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)


@dataclasses.dataclass(frozen=True)
class ImageSource:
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
