"""Several workers on the GPUs of a machine, each with cards of its own or a share of one.

A small unit leaves a GPU idle while it traces, compiles, saves and dispatches. Others fill that.
"""

import functools
import os
import subprocess
import sys
from typing import Any

import jax

from pe_research.identity.changes import recipe_at_hand
from pe_research.training.devices import USABLE_SHARE
from pe_research.training.memory import run_bytes
from pe_research.training.settings import EvalSettings
from pe_research.workdir.store import Unit

_FRACTION, _OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_FRACTION = 0.75
_MOST_ON_A_GPU = 4  # Each has a CUDA context outside its share, and all take turns to compute.
_MARGIN = 2  # The estimates of memory are good to about this factor.
_TRIAL = "import jax; jax.device_put(0, jax.devices('cuda')[0]).block_until_ready()"


def local_gpus() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]


def environment(number: int, workers: int) -> dict[str, str]:
    """For worker `number`. All get as much, or a unit's rounding would depend on its worker."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = [device.local_hardware_id for device in local_gpus()]
    names = [visible.split(",")[card] if visible else str(card) for card in cards]
    own = names[number % len(names) :: workers][: max(1, len(names) // workers)]
    variable = _OLD_FRACTION if os.environ.get(_OLD_FRACTION) else _FRACTION  # JAX refuses both.
    fraction = float(os.environ.get(variable) or _JAX_FRACTION) / -(-workers // len(names))
    return {
        "JAX_PLATFORMS": "cuda,cpu",
        "CUDA_VISIBLE_DEVICES": ",".join(own),
        variable: f"{fraction:.4g}",
    }


def workers_with_room(units: list[Unit]) -> int:
    """As many as leave each room for any whole unit, if two on a GPU do. Or else one, for all."""
    gpus, on_each = local_gpus(), _MOST_ON_A_GPU
    room = USABLE_SHARE * (gpus[0].memory_stats() or {}).get("bytes_limit", 0) / _MARGIN
    for unit in {(unit.program, len(unit.runs)): unit for unit in units}.values():
        if not (recipe := recipe_at_hand(unit)):
            return 1
        settings = EvalSettings(**unit.request["eval"])
        needed = len(unit.runs) * run_bytes(recipe, settings)
        if (on_each := min(on_each, int(room / needed))) < 2:
            return 1
    return on_each * len(gpus)


def obstacle() -> str:
    """Why no other process can work on the GPUs, and the remedy. Empty if one can."""
    for stats in (device.memory_stats() or {} for device in local_gpus()):
        if stats.get("pool_bytes", 0) > stats.get("bytes_limit", 0) / 10:
            return (
                "This process has reserved the GPU's memory. Start a new one, with cpu among any "
                "JAX_PLATFORMS"
            )
    if refusal := _refusal_of_a_second_process():
        return (
            f"A second process cannot use the GPU ({refusal}). If nvidia-smi shows an exclusive "
            "compute mode, start a rank for each GPU"
        )
    return ""


@functools.cache
def _refusal_of_a_second_process() -> str:
    small = environment(0, 1) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    words = [sys.executable, "-P", "-c", _TRIAL]
    trial = subprocess.run(words, env=os.environ | small, capture_output=True, text=True)
    last_words = trial.stderr.strip().rpartition("\n")[2] or f"status {trial.returncode}"
    return last_words if trial.returncode else ""
