"""With `train.steps = 0`, the starting weights are scored as they are."""

import pandas as pd
import pytest
from tiny import TINY

from pe_research.errors import UsageError
from pe_research.sweep import evaluate, plan, run_sweep
from pe_research.sweep.expansion import expand
from pe_research.training.modalities.sequences import SequenceRecipe

BASE = TINY | {"encoding": "rope"}
SCORED = BASE | {"train": {"steps": 0, "max_length": 6}}


@pytest.mark.slow
def test_the_parents_scores_come_back_with_nothing_of_training_built(tmp_path, monkeypatch):
    run_sweep(BASE, tmp_path / "base")
    monkeypatch.setattr(SequenceRecipe, "training_feed", None)
    monkeypatch.setattr("pe_research.training.step.optimizer", None)
    monkeypatch.setattr("pe_research.sweep.parents.code_fault", lambda _: "")
    start = {"train.start_from": tmp_path / "base"}
    assert plan(SCORED, start).training_compiles == 0
    run_sweep(SCORED, tmp_path / "scored", start)

    before, after = (pd.read_csv(tmp_path / name / "curves.csv") for name in ("base", "scored"))
    columns = ["seed", "split", "x", "metric", "value"]
    pd.testing.assert_frame_equal(after[columns], before[columns])
    assert set(after.step) == {0}
    assert set(pd.read_csv(tmp_path / "scored/runs.csv").status) == {"done"}
    assert pd.read_csv(tmp_path / "scored/training.csv").empty

    evaluate(tmp_path / "scored", lengths=[12])
    assert set(pd.read_csv(tmp_path / "scored/curves.csv").x) == {4, 9, 12}
    with pytest.raises(UsageError, match=r"train.batch_size has no effect with train.steps = 0"):
        expand(SCORED, start | {"train.batch_size": 4})
