"""`search`: successive halving over a space of encodings, on validation data alone."""

import dataclasses
import functools
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from pe_research.analysis.exports import export_table
from pe_research.bench import scoring
from pe_research.bench.admission import broken_laws, refusals
from pe_research.bench.space import Slots, sample
from pe_research.bench.stages import Stages
from pe_research.bench.suite import Suite
from pe_research.core import Count
from pe_research.core.caching import digest
from pe_research.core.host import on_the_host
from pe_research.core.options import convert
from pe_research.errors import UsageError
from pe_research.identity.source import plugins_in
from pe_research.runs.config import ConfigSource
from pe_research.runs.plugins import Plugins, blaming_plugins, use_plugins
from pe_research.workdir.store import Workdir

Budget = Literal["seeds", "steps"]
_FACTOR = 3  # Each rung keeps a third of the candidates, and gives each three times the budget.


@dataclasses.dataclass(frozen=True)
class Search:
    winner: str
    rungs: pd.DataFrame  # A row for each candidate in each rung, with its validation scores.
    refused: dict[str, str]  # Why each candidate that was drawn and not trained cannot run.
    folder: str  # Where both are written.


@on_the_host()
def search(
    slots: Slots,
    workdir: str | Path,
    *,
    config: ConfigSource = "bench_v1:search",
    overrides: Mapping[str, Any] | None = None,
    candidates: int = 27,
    rungs: int = 3,
    grow: Budget = "seeds",
    plugins: Plugins = (),
    workers: int | None = None,
    retrain_changed: bool = False,
    config_to: str | Path | None = None,
) -> Search:
    """Finds the encoding of a space that scores best on validation data, by successive halving.

    Args:
        slots: For each part of a candidate, its choices. They may have sets, and `none` is no part.
        workdir: As for a sweep.
        config: A suite, whose seeds and steps are those of the last rung.
        overrides: Values by dotted key.
        candidates: How many to draw from the space, or all if it has fewer.
        rungs: Each has a third of the candidates of the one before.
        grow: What is tripled from one rung to the next.
        plugins: Python files that define encodings or tasks.
        workers: As for a sweep.
        retrain_changed: Whether to start afresh any runs whose code has changed.
        config_to: Trains nothing, and writes the config of the next rung to this JSON file.
    """
    sources, suite = use_plugins(plugins), Suite.read(config, overrides)
    store = Workdir.open(workdir, may_be_new=True)
    stages = Stages(store, sources, workers, retrain_changed, config_to)
    candidates, rungs = convert(candidates, Count, "candidates"), convert(rungs, Count, "rungs")
    budgets = _budgets(suite, rungs, convert(grow, Budget, "grow"))
    with blaming_plugins():
        refusal = functools.partial(_refusal, budgets[0], store, plugins)
        alive, refused = sample(slots, candidates, refusal)
    if len(alive) < 2:
        why = "".join(f" {spec}: {reason}" for spec, reason in list(refused.items())[:1])
        raise UsageError(f"A search needs two candidates that can run every task. Add some.{why}")

    home = store.folder / "search" / digest([alive, [each.digest for each in budgets]])[:8]
    found = []
    for number, budget in enumerate(budgets, 1):
        plan = {spec: dict.fromkeys(budget.abilities, tuple(budget.rates)) for spec in alive}
        title = f"Rung {number} of {rungs}, with {len(alive)} candidates"
        table = _ranked(stages.curves(budget, plan, budget.seeds, title))
        found.append(table.assign(rung=number, seeds=len(budget.seeds)))
        # Two go on, or the later rungs would decide nothing.
        alive = table["encoding"][: max(2, math.ceil(len(alive) / _FACTOR))].tolist()
        home.write("rungs.csv", export_table(pd.concat(found), "csv").encode())
    reasons = pd.DataFrame(refused.items(), columns=["encoding", "reason"])
    home.write("refused.csv", export_table(reasons, "csv").encode())
    return Search(alive[0], pd.concat(found, ignore_index=True), refused, str(home))


def _budgets(suite: Suite, rungs: int, grow: Budget) -> list[Suite]:
    """The suite of each rung. Runs of the earlier ones are reused, or trained on."""
    steps = min(run.train.steps - run.train.warmup_steps for run in suite.grid.runs)
    has = len(suite.seeds) if grow == "seeds" else steps
    if rungs - 1 > math.log(max(has, 1) + 0.5, _FACTOR):
        raise UsageError(
            f"{suite.name} has too few {grow} to triple them over {rungs} rungs. Lower --rungs."
        )
    shares = [_FACTOR**-later for later in reversed(range(rungs))]
    if grow == "seeds":
        return [suite.with_seeds(math.floor(round(s * has, 6))) for s in shares]
    return [suite.with_steps(share) for share in shares]


def _refusal(suite: Suite, store: Workdir, plugins: Plugins, spec: str) -> str:
    """A plug-in that leaks the future would win. The tests check the shipped methods."""
    # Each takes seconds, so a large space would otherwise begin with minutes of silence.
    print(f"Checking that {spec} can run every task.", file=sys.stderr, flush=True)
    if reasons := refusals(suite, spec, store):
        return next(iter(reasons.values()))
    recipe = suite.run(spec, next(iter(suite.abilities))).recipe()
    return " ".join(broken_laws(recipe, plugins)) if plugins_in(recipe) else ""


def _ranked(curves: pd.DataFrame) -> pd.DataFrame:
    """As on the leaderboard, the score is of the lengths beyond training."""
    longer = curves[curves["multiple"] > 1]
    by_ability = {
        spec: scoring.at_best_rates(own)["score"]
        for spec, own in longer.groupby("encoding", sort=False)
    }
    table = pd.DataFrame(by_ability).T.rename_axis(index="encoding", columns=None)
    table.insert(0, "score", table.mean(axis=1))
    return table.sort_values("score", ascending=False, kind="stable").reset_index()
