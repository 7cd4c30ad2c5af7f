"""The refusals that take some computing, and so are left out of `expand` and `plan`."""

import functools

from pe_research.checking.idle import require_effect
from pe_research.checking.tasks import require_valid_examples
from pe_research.core.composition import compose
from pe_research.identity.source import remembered, source_digest
from pe_research.sweep.expansion import Sweep
from pe_research.workdir.store import Workdir


def vet(sweep: Sweep, workdir: Workdir) -> None:
    """Raises `UsageError` for a task with bad ids, or a part of an encoding that has no effect."""
    planned = {unit.program for unit in workdir.units(skip_damaged=True)}
    programs = {run.program: run for run in sweep.runs}
    recipes, tried = {program: run.recipe() for program, run in programs.items()}, set()
    # Unless data or tags play a part, a method that acts on the shortest task acts on all.
    for program, recipe in sorted(recipes.items(), key=lambda item: item[1].model.train_tokens):
        require_valid_examples(recipe, sweep.evaluation)
        by_task = recipe.task.fingerprint or compose(recipe.encoding).needs_tags
        case = recipe.encoding, recipe.model_settings, recipe.train, by_task and recipe.task
        parent = programs[program].parent
        is_given = parent and parent.checkpoint == recipe.encoding.spec  # So not the user's to fix.
        if program not in planned and case not in tried and not is_given:
            tried.add(case)
            key = ["has effect", source_digest(recipe), program, vars(sweep.evaluation)]
            remembered(key, functools.partial(require_effect, recipe, sweep.evaluation))
