"""The study's released code, imported from a checkout and set up by its own example script."""

import functools
import importlib
import sys
import time
import types
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import optax
from workloads import Workload

PACKAGE = "randomized_positional_encodings"
# Near the middles of five equal parts of 1 to 40. Their mean is 20, not 20.5, in its favour.
SAMPLED_LENGTHS = (4, 12, 20, 28, 36)


class _Captured(Exception):
    pass


def load(checkout: Path, module: str) -> Any:
    """The folder may have any name."""
    sys.modules.setdefault(PACKAGE, types.ModuleType(PACKAGE)).__path__ = [str(checkout)]
    return importlib.import_module(f"{PACKAGE}.experiments.{module}")


def require(checkout: Path) -> None:
    load(checkout, "example")


@functools.cache
def _settings(checkout: Path, workload: Workload) -> Any:
    """What the example would train with."""
    example, name = load(checkout, "example"), workload.released_encoding
    example.flags.FLAGS(["example", f"--task={workload.task}"])
    options = {"noise_max_length": 2048} if name.startswith("NOISY") else {}
    example._ARCHITECTURE_PARAMS.update(
        positional_encodings=name, positional_encodings_params=options
    )

    def capture(settings: Any, **_: Any) -> None:
        raise _Captured(settings)

    try:
        with mock.patch.object(example.training, "TrainingWorker", capture):
            return example.main([])
    except _Captured as captured:
        return captured.args[0]


@functools.cache
def _start(checkout: Path, workload: Workload) -> tuple[Any, Any]:
    settings, key = _settings(checkout, workload), jax.random.PRNGKey(0)
    batch = settings.task.sample_batch(key, length=10, batch_size=settings.batch_size)
    clip = optax.clip_by_global_norm(settings.max_grad_norm)
    optimizer = optax.chain(clip, optax.adam(settings.learning_rate))
    return settings.model.init(key, batch["input"]), optimizer


def rate(checkout: Path, workload: Workload) -> float:
    """Model-steps a second. The first call compiles."""
    settings, update = _settings(checkout, workload), load(checkout, "training")._update_parameters
    weights, optimizer = _start(checkout, workload)
    lengths = SAMPLED_LENGTHS * (2 if jax.default_backend() == "cpu" else 40)
    functions = settings.loss_fn, settings.accuracy_fn
    keys = list(jax.random.split(jax.random.PRNGKey(1), len(lengths)))
    moments = jax.block_until_ready(optimizer.init(weights))
    began = time.perf_counter()
    for key, length in zip(keys, lengths, strict=True):
        batch = settings.task.sample_batch(key, length=length, batch_size=settings.batch_size)
        weights, moments, _ = update(
            weights, key, batch, settings.model.apply, *functions, optimizer, moments
        )
    jax.block_until_ready(weights)
    # It uses one accelerator, so it is credited with a copy on each.
    return jax.local_device_count() * len(lengths) / (time.perf_counter() - began)
