"""What a run was trained with."""

import functools
import importlib.metadata
import json
import os
import platform
import subprocess
from pathlib import Path

_LIBRARIES = ("pe-research", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def _installed(name: str) -> importlib.metadata.Distribution | None:
    """None for a package that is run from its folder."""
    return next(iter(importlib.metadata.distributions(name=name)), None)


@functools.cache
def versions() -> dict[str, str]:
    found = {name: getattr(_installed(name), "version", "unknown") for name in _LIBRARIES}
    return found | {"python": platform.python_version()}


@functools.cache
def revision() -> str:
    """The package's git commit, with `-dirty` after uncommitted edits. Empty if it is unknown."""
    if shipped := os.environ.get("PE_RESEARCH_REVISION"):
        return shipped
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        package = _installed("pe-research")
        origin = package.read_text("direct_url.json") if package else None
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id", "")

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        edits = git("status", "--porcelain", "--", "pe_research", "configs")
        return git("rev-parse", "HEAD") + ("-dirty" if edits else "")
    except (OSError, subprocess.CalledProcessError):
        return ""
