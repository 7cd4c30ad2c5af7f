"""An accelerator that was asked for and is not there stops a command."""

import importlib.util
import os
import shutil

import jax
import pytest
from tiny import run_command

from pe_research.errors import UsageError
from pe_research.sweep import evaluate, inspect, load
from pe_research.workdir.store import Workdir

pytestmark = pytest.mark.skipif(
    bool(shutil.which("nvidia-smi") or importlib.util.find_spec("libtpu")),
    reason="needs a machine with no accelerator and no libtpu",
)
SWEEP = "sweep", "--config=quickstart", "--workdir=out"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platforms", "remedy"),
    [
        ("cuda,cpu", "nvidia-smi"),
        ("cuda", "nvidia-smi"),
        ("tpu,cpu", "`tpu` extra"),
    ],
)
def test_a_missing_accelerator_is_refused(tmp_path, platforms, remedy):
    environment = os.environ | {"JAX_PLATFORMS": platforms}
    ran = run_command(*SWEEP, cwd=tmp_path, env=environment)
    assert ran.returncode == 2 and "Traceback" not in ran.stderr, ran.stderr
    assert remedy in ran.stderr and "JAX_PLATFORMS=cpu" in ran.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "arguments"), [(evaluate, ()), (inspect, ["run"]), (load, ["run"]), (load, ())]
)
def test_scoring_and_loading_refuse_it_too(tmp_path, function, arguments):
    Workdir.open(tmp_path, may_be_new=True).create()
    jax.devices()  # Once JAX has started, the option no longer changes its devices.
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cuda,cpu")
    try:
        with pytest.raises(UsageError, match="nvidia-smi"):
            function(tmp_path, *arguments)
    finally:
        jax.config.update("jax_platforms", before)
