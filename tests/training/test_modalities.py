"""A new modality is a task and a recipe in one file."""

from pathlib import Path

import jax
import pytest
from tiny import recipe_of

from pe_research.core import make_key
from pe_research.errors import UsageError
from pe_research.runs.plugins import use_plugins
from pe_research.sweep import inspect, run_sweep
from pe_research.training.frozen import unless_frozen
from pe_research.training.modalities.sequences import SequenceRecipe

SERIES = Path(__file__).parents[1] / "support/series.py"


def test_a_plugin_modality_is_trained_scored_reported_and_inspected(tmp_path):
    config = {
        "task": "trend",
        "model": {"layers": 1, "width": 16, "heads": 2, "dropout": 0.0},
        "train": {"steps": 150, "batch_size": 16, "max_length": 6, "learning_rate": 0.01},
        "eval": {"lengths": [6], "examples": 256},
        "sweep": {"encoding": ["none", "alibi"]},
    }
    results = run_sweep(config, tmp_path, plugins=[SERIES], workers=1)
    accuracy = results.scores.set_index("encoding").in_distribution_mean
    # Without their order, rising and falling series are the same numbers.
    assert accuracy["alibi"] == 1 and accuracy["none"] == pytest.approx(0.5, abs=0.1)
    assert "trend" in (tmp_path / "report.html").read_text()
    found = inspect(tmp_path, results.runs.run_id[0], only=["attention_maps", "adjacency"])
    assert "defines no `shuffled`" in found.skipped["adjacency"]
    assert len(found.tables["attention_maps"]) == 2 * 7 * 7


def test_only_the_plugins_in_use_supply_recipes(tmp_path):
    grasping = tmp_path / "grasping.py"
    grasping.write_text(SERIES.read_text().replace("task_type = Trend", "task_type = Task"))
    use_plugins([grasping])
    with pytest.raises(UsageError, match="SeriesRecipe and SequenceRecipe are both recipes for"):
        recipe_of()
    use_plugins([])
    assert type(recipe_of()) is SequenceRecipe


def test_train_only_refuses_a_layer_that_it_does_not_know():
    recipe = recipe_of(train__only="mlp")
    weights = jax.eval_shape(recipe.model.init, make_key(0))
    weights["block0"]["rms"] = weights["block0"].pop("norm1")
    with pytest.raises(UsageError, match="which group the parameter block0/rms/bias is in"):
        unless_frozen(recipe, weights, weights)
