"""Prints the scratch memory of a study model on TPU v5e, by the compiler. It needs no TPU.

Given the names of some of the benchmark's tasks, it compiles only those.
"""

import math
import os
import sys
import tempfile

from workloads import WORKLOADS, members

from pe_research.sweep.trial import environment
from pe_research.training.devices import DeviceBudget, Placement
from pe_research.training.population import Population
from pe_research.training.step_options import StepOptions
from pe_research.training.targets import Target

CHIPS, MODELS_PER_CHIP = 4, 8


def main() -> None:
    budget = DeviceBudget(math.inf, devices=Target.named(f"v5e-{CHIPS}").host_devices())
    print("| Task | Tokens | All kept, MB | As shipped, MB | Operations | Bytes moved |")
    print("|---" * 6 + "|")
    for workload in (w for w in WORKLOADS if w.task in (sys.argv[1:] or [w.task])):
        recipe, count = workload.recipe(), CHIPS * MODELS_PER_CHIP
        longest = recipe.trained[-1]
        population = Population(recipe, members(count), (longest,), budget)
        placement = Placement.of(count, recipe.train.batch_size, budget)
        programs = [
            population.traced(placement, options=options).lower().compile()
            for options in (StepOptions(), StepOptions.of(placement))
        ]
        kept, shipped = (p.memory_analysis().temp_size_in_bytes / MODELS_PER_CHIP for p in programs)
        before, after = (program.cost_analysis() for program in programs)
        changes = [f"{after[name] / before[name] - 1:+.0%}" for name in ("flops", "bytes accessed")]
        figures = " | ".join([f"{kept / 1e6:.0f}", f"{shipped / 1e6:.0f}", *changes])
        print(f"| {workload.task} | {recipe.tokens(longest)} | {figures} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        switches = environment(logs)  # libtpu reads them when it loads, which is in `main`.
        os.environ.clear()
        os.environ.update(switches)
        main()
