"""Tests that need an optional program skip without it, except in CI."""

import os

import pytest

from pe_research.tasks.vision.data.originals import ORIGINALS

# Read now, since some tests put a stand-in in ORIGINALS.
DEBIAN_FASHION_MNIST = ORIGINALS["fashion_mnist"].installed


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_fashion_mnist():
    require(DEBIAN_FASHION_MNIST.is_dir(), "needs Debian's dataset-fashion-mnist")
