"""Compiles a unit for a TPU that is not there.

That takes a process of its own. libtpu reads its switches once, when it loads, and aborts on some
errors; and on a TPU host, JAX would claim the chips, which a sweep may be using.
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

from pe_research.errors import UsageError
from pe_research.runs.config import EngineSettings
from pe_research.runs.plugins import Plugins, blaming_plugins, use_plugins
from pe_research.runs.run import Run
from pe_research.training.buckets import training_buckets
from pe_research.training.devices import USABLE_SHARE, DeviceBudget, is_out_of_memory
from pe_research.training.memory import traced_training_bytes
from pe_research.training.population import Population
from pe_research.training.step_options import StepOptions
from pe_research.training.targets import Target, collectives, largest_population
from pe_research.workdir.members import members_of
from pe_research.workers.children import command, on_the_cpu

_SWITCHES = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    # With these three, libtpu has nothing to ask the cloud's metadata server.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",  # Any will do: the topology says what to compile for.
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    # Its lock file keeps two processes off one chip, and compiling uses none.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """The compiler's figures for the training step of the unit that needs most memory."""

    task: str
    encoding: str
    members: int
    population: int  # Members at a time on one host, filler included.
    micro_batch: int | None  # The examples at a time, if a whole batch does not fit.
    bytes_per_chip: int
    allowed_bytes_per_chip: int
    largest_population: int  # On one host. 0 if one member exceeds what is allowed.
    largest_compiled: int  # If this is less, `largest_population` was scaled up from it.
    collectives: tuple[str, ...]


def require_compiler() -> None:
    if not importlib.util.find_spec("libtpu"):
        raise UsageError(
            "--target needs the TPU compiler, which runs on x86-64 Linux. In a checkout, install "
            "it with: pip install -e '.[tpu]'"
        )


def compile_trial(
    units: list[list[Run]], target: Target, engine: EngineSettings, plugins: Plugins
) -> Trial:
    """Compiles the one of `units` that needs most memory."""
    paths = [plugins] if isinstance(plugins, str | Path) else plugins
    request = {
        "units": [(runs[0].record, len(runs)) for runs in units],
        "target": target.name,
        "engine": vars(engine),
        "plugins": [str(path) for path in paths],
    }
    with tempfile.TemporaryDirectory() as folder:
        answer_file = Path(folder) / "answer.json"
        child = subprocess.run(
            command(serve, answer_file),
            input=json.dumps(request),
            env=environment(folder),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode:
            ending = "\n".join(child.stderr.splitlines()[-20:])
            raise ChildProcessError(
                f"Compiling for {target.name} ended with status {child.returncode}.\n{ending}"
            )
        answer = json.loads(answer_file.read_text())
    if "mistake" in answer:
        raise UsageError(answer["mistake"])
    return Trial(**answer | {"collectives": tuple(answer["collectives"])})


def environment(log_folder: str) -> dict[str, str]:
    """For a process that loads libtpu only to compile, whatever TPU this machine has."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TPU_", "CLOUD_TPU_")) or name == "TPU_LIBRARY_PATH"
    }
    return on_the_cpu(kept) | _SWITCHES | {"TPU_LOG_DIR": log_folder}


def serve(answer_file: str) -> None:
    """Answers the request on standard input."""
    request = json.load(sys.stdin)
    try:
        use_plugins(request["plugins"])
        with blaming_plugins():
            run, members = max(
                ((Run.of(record), members) for record, members in request["units"]),
                key=lambda unit: unit[1] * traced_training_bytes(unit[0].recipe()),
            )
        target, engine = Target.named(request["target"]), EngineSettings(**request["engine"])
        answer = vars(_compile(run, members, target, engine))
    except UsageError as error:
        answer = {"mistake": str(error)}
    Path(answer_file).write_text(json.dumps(answer))


def _compile(run: Run, members: int, target: Target, engine: EngineSettings) -> Trial:
    recipe, task, encoding = run.recipe(), run.settings["task"], run.settings["encoding"]
    allowed = engine.memory_gb * 1e9 if engine.memory_gb else USABLE_SHARE * target.chip_bytes
    buckets = training_buckets(recipe, members, engine.buckets, target.chips_per_host)
    budget = DeviceBudget(allowed, devices=target.host_devices(), on_accelerator=True)
    population = Population(recipe, members_of([run] * members), buckets, budget)
    try:
        program = population.program()
    except NotImplementedError as error:
        raise UsageError(
            f"{task} / {encoding} uses an operation that a TPU lacks. Replace it. JAX said: {error}"
        ) from None
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(
            f"Not even one model of {task} / {encoding} fits on a host of {target.name}, with one "
            "example at a time. Lower the length, the resolution or the model's size. The compiler "
            f"said: {str(error).splitlines()[0]}"
        ) from None
    options = StepOptions.of(program.placement)
    at_once = options.micro_batch(recipe, buckets[-1], recipe.train.batch_size)
    compiled, largest = largest_population(population)
    return Trial(
        task=task,
        encoding=encoding,
        members=members,
        population=program.placement.size,
        micro_batch=at_once if at_once < recipe.train.batch_size else None,
        bytes_per_chip=program.bytes_needed,
        allowed_bytes_per_chip=int(allowed),
        largest_population=largest,
        largest_compiled=compiled,
        collectives=tuple(collectives(program.compiled)),
    )
