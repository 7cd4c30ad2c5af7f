"""A worker's steps reuse their memory, and do not ask the kernel for fresh pages."""

import platform
import subprocess
import sys

import pytest

FAULTS_IN_TEN_STEPS = """
import resource, sys
import jax, jax.numpy as jnp
from pe_research.workers.handles import require_platform

if sys.argv[1] == "worker":
    require_platform()
step = jax.jit(lambda x: (jnp.sin(jnp.outer(x, x)) @ jnp.stack([x] * 8, 1)).sum())
counts = []
for _ in range(15):
    step(jnp.ones(4400)).block_until_ready()
    counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
print(counts[-1] - counts[4])
"""
LIBRARY, VERSION = platform.libc_ver()


@pytest.mark.slow
@pytest.mark.skipif(LIBRARY != "glibc" or VERSION < "2.35", reason="It needs glibc 2.35.")
def test_a_step_takes_no_fresh_pages(monkeypatch):
    monkeypatch.setenv("PE_RESEARCH_CORES", "2")
    plain, worker = (
        int(subprocess.check_output([sys.executable, "-c", FAULTS_IN_TEN_STEPS, kind]))
        for kind in ("plain", "worker")
    )
    assert worker < plain / 5
