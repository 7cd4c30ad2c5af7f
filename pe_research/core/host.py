"""Small computations that belong on the CPU, even beside an accelerator."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Makes the CPU this thread's default device, unless JAX_PLATFORMS leaves it out.

    The first array on a GPU makes JAX reserve most of the card, until the process ends.
    """
    platforms = (jax.config.jax_platforms or "cpu").split(",")  # type: ignore[attr-defined]
    with jax.default_device("cpu" if "cpu" in platforms else None):
        yield
