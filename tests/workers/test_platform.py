"""An accelerator that was asked for and is not there stops a command. JAX must start afresh."""

import importlib.util
import os
import shutil

import pytest
from tiny import run_command

pytestmark = pytest.mark.skipif(
    bool(shutil.which("nvidia-smi") or importlib.util.find_spec("libtpu")),
    reason="needs a machine with no accelerator and no libtpu",
)
SWEEP = "sweep --config=quickstart --workdir=out"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platforms", "command", "remedy"),
    [
        ("cuda,cpu", SWEEP, "nvidia-smi"),
        ("cuda", SWEEP, "nvidia-smi"),
        ("tpu,cpu", SWEEP, "`tpu` extra"),
    ],
)
def test_a_missing_accelerator_is_refused(tmp_path, platforms, command, remedy):
    environment = os.environ | {"JAX_PLATFORMS": platforms}
    ran = run_command(*command.split(), cwd=tmp_path, env=environment)
    assert ran.returncode == 2 and "Traceback" not in ran.stderr, ran.stderr
    assert remedy in ran.stderr and "JAX_PLATFORMS=cpu" in ran.stderr
    assert not any(tmp_path.iterdir())
