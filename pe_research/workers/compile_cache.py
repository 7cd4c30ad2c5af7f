"""Compiled programs on disk, shared by the workers of a machine."""

import contextlib
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from pe_research.core.caching import cache_folder


def use_compile_cache() -> None:
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        compilation_cache.set_cache_dir(str(cache_folder("jax")))
        compilation_cache.reset_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with contextlib.suppress(OSError, ImportError):  # A cache in any state is only slow.
        remove_damaged(Path(jax.config.jax_compilation_cache_dir))  # type: ignore[attr-defined]


def remove_damaged(cache: Path) -> None:
    """JAX never replaces an entry that a kill cut short, and would compile it again for ever."""
    from jax._src.compilation_cache import decompress_executable  # Its format varies.

    stamp = cache / "checked"
    since = stamp.stat().st_mtime if stamp.exists() else 0.0
    stamp.touch()
    for entry in cache.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError):
            if entry.stat().st_mtime >= since:
                contents = entry.read_bytes()
                try:
                    decompress_executable(contents)
                except Exception:
                    entry.unlink()
