"""Tests that need an optional program skip without it, except in CI."""

import os

import pytest


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
