"""A worker's steps reuse their memory, and do not ask the kernel for fresh pages."""

import platform
import subprocess
import sys

import pytest
from tiny import TINY

FAULTS_AND_GROWTH = """
import resource, sys
import jax, jax.numpy as jnp, numpy as np, psutil
from pe_research.workers.handles import require_platform

if sys.argv[1] == "worker":
    require_platform()
step, samples = jax.jit(lambda x: jnp.outer(x, x)), []
for _ in range(int(sys.argv[3])):
    step(jnp.ones(int(sys.argv[2]))).block_until_ready()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    samples.append([faults, psutil.Process().memory_info().rss])
faults, resident = np.transpose(samples)
print(int(np.median(np.diff(faults))), resident.max() - resident[0])
"""
LIBRARY, VERSION = platform.libc_ver()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(LIBRARY != "glibc" or VERSION < "2.35", reason="It needs glibc 2.35."),
]


@pytest.fixture(autouse=True)
def few_cores(monkeypatch):
    """With many, the allocator is left alone."""
    monkeypatch.setenv("PE_RESEARCH_CORES", "2")


def faults_and_growth(kind, side, steps):
    """The page faults of a typical step that makes a square array, and the bytes that pile up."""
    words = [sys.executable, "-c", FAULTS_AND_GROWTH, kind, str(side), str(steps)]
    return list(map(int, subprocess.check_output(words).split()))


def test_a_step_takes_no_fresh_pages():
    plain, worker = (faults_and_growth(kind, 4400, 60)[0] for kind in ("plain", "worker"))
    assert worker < plain / 5


def test_large_blocks_do_not_pile_up():
    assert faults_and_growth("worker", 7000, 15)[1] < 2.5 * 4 * 7000**2


ARENAS_AFTER_A_SWEEP = """
import ctypes, sys
from pe_research.sweep import run_sweep

run_sweep(%r, sys.argv[1])
ctypes.CDLL(None).malloc_stats()
"""


def test_no_library_starts_a_second_arena(monkeypatch, tmp_path):
    """A thread that is given one maps every block above 64 MB afresh."""
    monkeypatch.delenv("JE_ARROW_MALLOC_CONF", raising=False)
    words = [sys.executable, "-c", ARENAS_AFTER_A_SWEEP % TINY, tmp_path]
    printed = subprocess.run(words, check=True, capture_output=True, text=True).stderr
    assert printed.count("Arena ") == 1
