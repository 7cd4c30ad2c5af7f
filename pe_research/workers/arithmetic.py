"""Keeps runs with fast products apart, since each kind of device has its own."""

import jax

from pe_research.errors import UsageError
from pe_research.workdir.store import Unit, visit

_KEY = "train.matmul_precision"


def require_same_products(units: list[Unit]) -> None:
    """Raises `UsageError` unless those of `units` that have yet to train may do so here."""
    fast = [unit for unit in units if _precision(unit) != "float32"]
    trained = visit(lambda unit: unit.weights.has_whole(), fast)
    asked = {_precision(unit) for unit, is_trained in trained if not is_trained}
    if not asked:
        return
    if (here := _family(jax.local_devices()[0].device_kind)) == "CPU":
        raise UsageError(
            f"{_KEY} = {min(asked)!r} has no effect on a CPU. Remove it, or train on a GPU or TPU."
        )
    if here == "GPU" and "bfloat16" in asked:
        raise UsageError(
            f"A GPU would compute {_KEY} = 'bfloat16' in TensorFloat-32. Ask for 'tensorfloat32', "
            "or set model.dtype to 'bfloat16'."
        )
    alike = [unit for unit in fast[0].workdir.units(skip_damaged=True) if _precision(unit) in asked]
    for unit, training in visit(lambda unit: unit.training.read(), alike):
        for setup in training["history"] if training else ():
            if (there := _family(setup["devices"])) != here:
                raise UsageError(
                    f"Runs with {_KEY} = {_precision(unit)!r} in this workdir were trained on a "
                    f"{there}, which rounds products otherwise than a {here}. Go on with a "
                    f"{there}, or use a new workdir."
                )


def _precision(unit: Unit) -> str:
    return unit.first_run.settings[_KEY]


def _family(devices: str) -> str:
    return "CPU" if devices.endswith("cpu") else "TPU" if "TPU" in devices else "GPU"
