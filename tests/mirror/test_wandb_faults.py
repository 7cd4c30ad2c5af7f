"""Runs that were deleted or are refused, and names that W&B's table can be sorted by."""

import re

import mirroring
import pytest
from mirroring import LOSS, finish, score, send

from pe_research.mirror import names, sender, supervisor
from pe_research.mirror.layout import snapshot
from pe_research.mirror.sender import Sender
from pe_research.runs.config import WandbSettings
from pe_research.workdir.store import Workdir

server, workdir, unit = mirroring.server, mirroring.workdir, mirroring.unit
ONLINE = WandbSettings(mode="online", group="study")


def test_each_score_has_a_name_that_wandb_can_sort_by(unit):
    specs = ["shifted(by=1)", "shifted(by=-1)"]
    for spec in specs:
        score(unit, [4, 8], extension=spec, canonical=spec)
    finish(unit)
    summary = snapshot(unit).summary
    scores = {
        k: v for k, v in summary.items() if k.startswith(("in_distribution", "extrapolation"))
    }
    valid = {k: v for k, v in scores.items() if re.fullmatch(r"[_a-zA-Z][_a-zA-Z0-9]*", k)}
    # Two scores of three settings, as trained and with each extension.
    assert len(valid) == 2 * 3 * 3
    assert sorted(valid.values()) == sorted(v for k, v in scores.items() if k not in valid)
    assert (
        valid["extrapolation_lr_25e_5_examples_16"] == scores["extrapolation/lr=25e-5,examples=16"]
    )
    assert len({names.sortable(spec, spec) for spec in specs}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("status", [409, 410])
def test_a_deleted_run_is_replaced_before_the_supervisor_gives_up(
    status, unit, server, monkeypatch
):
    assert 2 * sender.OPENING_SECONDS < supervisor.PATIENCE_SECONDS
    send(unit, "online")
    ((first, run),) = server.runs.items()
    server.deleted[server.runs.popitem()[0]] = status

    def next_generation():  # The client repeats a 409 until its time is up.
        monkeypatch.setattr(sender, "OPENING_SECONDS", 20 if signs_of_life else 4)
        signs_of_life.append(1)

    signs_of_life = []
    assert Sender(ONLINE, False, next_generation).update(unit)
    assert list(server.runs) == [first.removesuffix("0") + "1"] and len(signs_of_life) == 2
    assert server.runs.popitem()[1].curve(LOSS, "step") == run.curve(LOSS, "step")


@pytest.mark.slow
def test_a_run_that_cannot_be_opened_keeps_no_other_back(unit, workdir, server):
    units = Workdir.open(workdir).units()
    first, second = units
    server.refused = {sender.digest(["study", first.id]) + "-0": 400}
    problem, fine = sender._events(Sender(ONLINE, True), units)
    assert "refused" in problem and not fine
    assert [run.config["unit"] for run in server.runs.values()] == [second.id]
    server.refused.clear()
    assert not any(sender._events(Sender(ONLINE, True), units)) and len(server.runs) == 2


def test_a_pass_ends_after_three_failures_and_the_next_begins_with_the_others():
    class Failing:
        def update(self, unit):
            tried.append(unit)
            if unit in "abcd":
                raise ConnectionError(unit)
            return True

    units, tried = list("abcde"), []
    assert list(sender._events(Failing(), units)) == ["a", "b", "c"]
    list(sender._events(Failing(), units))
    assert tried[3:5] == ["d", "e"] and sorted(units) == list("abcd")
