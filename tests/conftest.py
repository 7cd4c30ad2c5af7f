"""Settings that must be in place before JAX is imported. Child processes inherit them."""

import gc
import importlib.metadata
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

# Tests spend their time compiling, which these make several times faster.
_XLA_FLAGS = " --xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
gc.set_threshold(50_000, 20, 20)  # Tracing makes so many objects that collecting them shows.

os.environ.update(
    JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", "cpu"),
    # Dependencies would otherwise probe the cloud metadata address or send telemetry.
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    ENABLE_ORBAX_PROMETHEUS_TELEMETRY="false",
    FSSPEC_GS_TOKEN="anon",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="",  # Or Ray reports that its reports are off.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    XLA_FLAGS=os.environ.get("XLA_FLAGS", "") + _XLA_FLAGS,
    OPENBLAS_NUM_THREADS="1",  # Its threads spin while the other tests have the cores.
)
# Many tests compile the same program, so all processes and all runs of pytest share one cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache. The processes of one run share theirs."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["XDG_CACHE_HOME"] = str(shared / "cache")


@pytest.fixture(autouse=True, scope="session")
def _no_datasets_from_afar():
    """A config that names a dataset would download it, on any machine that lacks it."""
    import requests

    get = requests.get

    def local(url, *args, **kwargs):
        if urlsplit(url).hostname not in ("127.0.0.1", "localhost"):
            pytest.fail(f"This test would download {url}. Give it a stand-in.")
        return get(url, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requests, "get", local)
        yield


@pytest.fixture(autouse=True)
def _no_plugins_left_behind():
    yield
    from pe_research.runs.plugins import use_plugins  # It imports JAX.

    use_plugins([])


@pytest.fixture
def trained(monkeypatch):
    """The seeds and the range of steps of each call to train."""
    from pe_research.training.population import Population

    calls, train = [], Population.train

    def spy(self, state, start, stop, *callbacks):
        calls.append((self._members.seed.tolist(), start, stop))
        return train(self, state, start, stop, *callbacks)

    monkeypatch.setattr(Population, "train", spy)
    return calls


@pytest.fixture
def gcs(monkeypatch):
    """Points gs://bucket at a server on loopback, here and in child processes."""
    from bucket import bucket

    with bucket() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def no_figures():
    """For tests of sweeps that never look at the page, which takes longer than their training."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pe_research.analysis.report.page.render", lambda *_: {"report.html": b"new"})
        yield
