"""A worker's steps reuse their memory, and do not ask the kernel for fresh pages."""

import platform
import subprocess
import sys

import pytest
from tiny import TINY

FAULTS_IN_TEN_STEPS = """
import resource, sys
import jax, jax.numpy as jnp
from pe_research.workers.handles import require_platform

if sys.argv[1] == "worker":
    require_platform()
step = jax.jit(lambda x: jnp.outer(x, x))  # 77 MB, which no fusion can spare.
counts = []
for _ in range(15):
    step(jnp.ones(4400)).block_until_ready()
    counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
print(counts[-1] - counts[4])
"""
LIBRARY, VERSION = platform.libc_ver()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(LIBRARY != "glibc" or VERSION < "2.35", reason="It needs glibc 2.35."),
]


def test_a_step_takes_no_fresh_pages(monkeypatch):
    monkeypatch.setenv("PE_RESEARCH_CORES", "2")
    plain, worker = (
        int(subprocess.check_output([sys.executable, "-c", FAULTS_IN_TEN_STEPS, kind]))
        for kind in ("plain", "worker")
    )
    assert worker < plain / 5


ARENAS_AFTER_A_SWEEP = """
import ctypes, sys
from pe_research.sweep import run_sweep

run_sweep(%r, sys.argv[1])
ctypes.CDLL(None).malloc_stats()
"""


def test_no_library_starts_a_second_arena(monkeypatch, tmp_path):
    """A thread that is given one maps every block above 64 MB afresh."""
    monkeypatch.setenv("PE_RESEARCH_CORES", "2")
    monkeypatch.delenv("JE_ARROW_MALLOC_CONF", raising=False)
    words = [sys.executable, "-c", ARENAS_AFTER_A_SWEEP % TINY, tmp_path]
    printed = subprocess.run(words, check=True, capture_output=True, text=True).stderr
    assert printed.count("Arena ") == 1
