"""The `evaluate` command, and extensions in a config."""

import json
import shutil

import pytest
from editing import edit, files

from pe_research.cli import main
from pe_research.cli.arguments import parse
from pe_research.errors import UsageError
from pe_research.sweep import evaluate, load, plan, run_sweep, status
from pe_research.sweep.additions import Cohort
from pe_research.sweep.expansion import expand
from pe_research.sweep.notes import notes_on
from pe_research.workdir.folder import Folder
from pe_research.workers.job import Paused
from pe_research.workers.scoring import Scorer

CONFIG = {
    "task": "reverse_string",
    "model": {"layers": 1, "width": 8, "heads": 1, "dropout": 0.0},
    "train": {"steps": 8, "batch_size": 4, "max_length": 4},
    "eval": {"lengths": [4], "examples": 8, "splits": ["test"]},
    "sweep": {"seed": [0, 1], "encoding": ["rope"]},
}
ALIBI = {"encoding": "alibi", "eval.lengths": [3]}
PLUGIN = """
import dataclasses
from pe_research.core import Extension

@dataclasses.dataclass(frozen=True)
class Sharper(Extension):
    name = "sharper"
    reads = ()

    def logits(self, params, logits, q, ctx):
        return {}
"""


pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, no_figures):
    """Filled by two configs, of which that with rope is the later."""
    folder = tmp_path_factory.mktemp("finished")
    run_sweep(CONFIG, folder, ALIBI, workers=1)
    run_sweep(CONFIG, folder, workers=1)
    return folder


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "workdir")


def lines(folder):
    return set((folder / "curves.csv").read_text().splitlines())


def points(results):
    return set(results.curves[["encoding", "extension", "x"]].itertuples(index=False, name=None))


def losses(results, extension):
    return results.curves.query("encoding == 'rope' and metric == 'loss'").pipe(
        lambda rows: rows[rows.extension == extension].value.tolist()
    )


def unit_of(folder, encoding):
    return folder / "units" / status(folder).set_index("encoding").unit[encoding].iloc[0]


def plugin(folder, expression):
    (folder / "sharper.py").write_text(PLUGIN.format(expression))
    return [folder / "sharper.py"]


def test_curves_are_added_beside_the_old_ones_and_accumulate(workdir, trained, capsys):
    before = lines(workdir)
    (workdir / "report.html").unlink()
    command = ["evaluate", "--workdir", str(workdir), "--workers", "1"]
    assert main([*command, "--extend", "yarn(factor=3)", "--lengths", "4,8"]) == 0
    assert "is skipped for the runs of alibi. It extends rope" in capsys.readouterr().err
    assert before < lines(workdir) and (workdir / "report.html").read_bytes() == b"new"
    stored = expand(workdir / "config.json").evaluation
    assert (stored.lengths, stored.extensions) == ((4, 8), ("yarn(factor=3)",))

    after = files(workdir)
    assert main([*command, "--extend", "yarn( factor=3.0 )"]) == 0
    assert "of which 0 to score" in capsys.readouterr().err and files(workdir) == after

    kept = lines(workdir)
    run_sweep(CONFIG, workdir, {"eval.extensions": "yarn(factor=3.0)"}, workers=1)
    run_sweep(CONFIG, workdir, workers=1)
    assert lines(workdir) == kept
    results = evaluate(workdir, "linear(factor=1)", workers=1)
    extensions = ["", "yarn(factor=3)", "linear(factor=1)"]
    assert points(results) == {("alibi", "", x) for x in (3, 4, 8)} | {
        ("rope", extension, x) for extension in extensions for x in (4, 8)
    }
    plain, changed, same = (losses(results, extension) for extension in extensions)
    assert same == pytest.approx(plain, rel=1e-5) and changed != pytest.approx(plain, rel=1e-5)
    assert set(results.runs.status) == {"done"} and not trained


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"extend": ["yarn", "yran"]}, "Unknown extension.*from: abf, alibi_i"),
        ({"extend": "alibi"}, "alibi is no extension"),
        ({"extend": "yarn(factor=0)"}, "factor must be"),
        ({"extend": "yarn+ntk"}, "Keep one"),
        ({"extend": "yarn", "lengths": [0]}, "--lengths must be"),
        ({"lengths": [2**24]}, "over the limit"),
        ({"resolutions": [8]}, "They take --lengths"),
        ({"extend": "yarn", "workers": 0}, "workers"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(workdir, arguments, message):
    before = files(workdir)
    with pytest.raises(UsageError, match=message):
        evaluate(workdir, **arguments)
    assert files(workdir) == before


def pause(*_):
    raise Paused


@pytest.mark.parametrize("swept_again", [False, True])
def test_what_a_stopped_call_never_scored_is_withdrawn(workdir, monkeypatch, swept_again):
    before = lines(workdir)
    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "score", pause)
        for _ in range(2):
            stopped = evaluate(workdir, "ntk", lengths=[8], workers=1)
            assert set(stopped.runs.status) == {"waiting"}
    if swept_again:
        run_sweep(CONFIG, workdir, workers=1)
    assert set(evaluate(workdir, workers=1).runs.status) == {"done"} and lines(workdir) == before
    assert expand(workdir / "config.json").evaluation == expand(CONFIG).evaluation


@pytest.mark.slow
def test_additions_outlast_a_sweep_and_reach_its_new_seeds(workdir, tmp_path, capsys):
    shutil.rmtree(unit_of(workdir, "alibi"))
    evaluate(workdir, "sharper", lengths=[8], plugins=plugin(tmp_path, "logits"), workers=1)
    more, note = {"sweep.seed": [0, 1, 2, 3]}, "Run `pe-research evaluate`"
    run_sweep(CONFIG, workdir, more, workers=1)
    assert note in capsys.readouterr().err
    assert load(workdir, status(workdir).run_id[0], "sharper")
    results = evaluate(workdir, workers=1)
    assert len(losses(results, "")) == len(losses(results, "sharper")) == 4 * 2
    run_sweep(CONFIG, workdir, more, workers=1)
    assert note not in capsys.readouterr().err


def edit_plan(unit, **changes):
    (unit / "unit.json").write_text(
        json.dumps(json.loads((unit / "unit.json").read_text()) | changes)
    )


@pytest.mark.parametrize(
    "note", ["damaged or missing", "training has not finished", "not the data"]
)
def test_runs_that_cannot_be_scored_are_left_as_they_are(workdir, trained, capsys, note):
    unit = unit_of(workdir, "rope")
    if note == "not the data":
        edit_plan(unit, data="another")
    elif note == "damaged or missing":
        (unit / "weights/8.zip").write_bytes((unit / "weights/8.zip").read_bytes()[:-100])
    else:
        for name in ("weights/8.zip", "done.json", "training.json"):
            (unit / name).unlink()
    before = files(unit)
    assert not evaluate(workdir, "yarn", workers=1).failed
    assert note in capsys.readouterr().err
    assert files(unit) == before and not trained and not (workdir / "retired").exists()
    shutil.rmtree(unit_of(workdir, "alibi"))
    with pytest.raises(UsageError, match=f"no trained run.*{note}"):
        evaluate(workdir, "yarn")


def test_scores_stand_in_a_copy_without_weights(workdir, trained):
    evaluate(workdir, "ntk", lengths=[8], workers=1)
    before = lines(workdir)
    for weights in workdir.glob("units/*/weights"):
        shutil.rmtree(weights)
    for overrides in ({}, {"eval.lengths": [8]}, {"eval.extensions": ["ntk"]}):
        assert set(run_sweep(CONFIG, workdir, overrides, workers=1).runs.status) == {"done"}
        assert lines(workdir) == before and not trained
    # A new length needs the model again, which is then given every score that it had.
    run_sweep(CONFIG, workdir, {"eval.lengths": [5]}, workers=1)
    assert trained and lines(workdir) > before


def test_one_command_reruns_every_config_of_a_workdir(workdir, tmp_path):
    evaluate(workdir, "ntk", lengths=[8], workers=1)
    assert main(["sweep", f"--config={workdir}", f"--workdir={tmp_path}/again", "--workers=1"]) == 0
    assert lines(tmp_path / "again") == lines(workdir) and len(status(workdir)) == 4
    assert (tmp_path / "again/config.json").read_text() == (workdir / "config.json").read_text()


def test_weights_that_vanish_meanwhile_are_not_trained_again(workdir, trained, monkeypatch):
    monkeypatch.setattr("pe_research.workdir.checkpoints.Checkpoints.has_whole", lambda _: True)
    (unit_of(workdir, "rope") / "weights/8.zip").unlink()
    before = lines(workdir)
    assert len(evaluate(workdir, "yarn", workers=1).failed) == 2
    assert lines(workdir) == before and not trained


def test_an_edited_model_is_scored_only_if_asked(workdir, monkeypatch):
    shutil.rmtree(unit_of(workdir, "alibi"))
    edit(monkeypatch, "model")
    with pytest.raises(UsageError, match=r"the model of reverse_string / rope\. .*--keep-changed"):
        evaluate(workdir, "ntk")
    (unit_of(workdir, "rope") / "done.json").unlink()  # So that a worker must accept it too.
    assert set(evaluate(workdir, workers=1, keep_changed=True).runs.status) == {"done"}


@pytest.mark.slow
def test_an_edited_extension_leaves_no_old_scores(workdir, tmp_path, capsys):
    name = "sharper+linear(factor=1)"  # It fits rope alone.
    first = evaluate(workdir, name, plugins=plugin(tmp_path, "9 * logits"), workers=1)
    assert losses(evaluate(workdir, workers=1), name) == losses(first, name)
    second = evaluate(workdir, plugins=plugin(tmp_path, "1 * logits"), workers=1)
    assert f"behaviour of {name} has changed" in capsys.readouterr().err
    assert losses(second, name) == pytest.approx(losses(second, ""), rel=1e-5)
    assert losses(second, name) != pytest.approx(losses(first, name), rel=1e-5)
    assert len(list(workdir.glob("retired/*/scores/*.json"))) == 1
    # Nor may a sweep of other runs report them.
    edited = plugin(tmp_path, "2 * logits")
    third = run_sweep(CONFIG, workdir, ALIBI, plugins=edited, workers=1)
    assert not losses(third, name) and third.runs.scored.all()


@pytest.mark.slow
def test_an_extension_that_fails_costs_no_other_curve(workdir, tmp_path):
    (unit_of(workdir, "rope") / "done.json").unlink()  # As in a first sweep.
    asked = {"eval.extensions": ["sharper", "yarn"]}
    results = run_sweep(CONFIG, workdir, asked, plugins=plugin(tmp_path, "1 / 0"), workers=1)
    assert points(results) == {("alibi", "", 3), ("rope", "", 4), ("rope", "yarn", 4)}
    assert len(results.failed) == 2 and results.runs.scored.all()
    assert "sharper raised ZeroDivisionError" in results.runs.error.iloc[-1]
    assert set(evaluate(workdir, workers=1).runs.status) == {"done"}


@pytest.mark.slow
def test_an_interrupted_call_goes_on_in_a_bucket(workdir, gcs, monkeypatch):
    shutil.rmtree(unit_of(workdir, "alibi"))
    bucket = Folder.at("gs://bucket/run")
    for path, contents in files(workdir).items():
        bucket.write(str(path.relative_to(workdir)), contents)

    def stopped_meanwhile(scorer, *_):
        scorer.announce = pause
        pause()

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "_add_extension", stopped_meanwhile)
        stopped = evaluate(str(bucket), "yarn", workers=1)
    assert stopped.runs.scored.all() and set(stopped.runs.status) == {"waiting"}
    resumed = evaluate(str(bucket), "yarn", workers=1)
    assert losses(resumed, "yarn") and set(resumed.runs.status) == {"done"}


@pytest.mark.slow
def test_the_stored_fit_is_what_is_scored_at_every_length(workdir, monkeypatch):
    shutil.rmtree(unit_of(workdir, "alibi"))
    name = "longrope(rounds=2)"
    evaluate(workdir, name, workers=1)
    (file,) = workdir.glob("units/*/scores/*-extended.json")
    fit = json.loads(file.read_text())["fitted"]["longrope"]
    assert fit["length"] == 16 and fit["after"][1] < fit["before"][1]

    loaded = load(workdir, status(workdir).run_id[1], name).weights["encoding"]["shared"]
    assert loaded["longrope.factors"].tolist() == pytest.approx(fit["params"]["factors"][1])

    monkeypatch.setattr("pe_research.training.fitting.fit_members", None)
    given = f"longrope(factors={fit['params']['factors'][1]})"
    results = evaluate(workdir, given, lengths=[3], workers=1)
    searched, told = (losses(results, extension) for extension in (name, given))
    assert len(searched) == 4 and searched[2:] == pytest.approx(told[2:], rel=1e-6)
    assert searched[:2] != pytest.approx(told[:2], rel=1e-6)  # The other seed has its own.


def test_more_lengths_of_text_are_scored_on_the_same_tokens_if_those_suffice(tmp_path, monkeypatch):
    (tmp_path / "t.txt").write_text("".join(f"Line {n} of a text.\n" for n in range(9000)))
    text = {"task": f"text(path={str(tmp_path / 't.txt')!r})", "model.kind": "decoder"}
    sweep = expand(CONFIG, text | {"eval.lengths": [64]})
    recipe, cohort = sweep.runs[0].recipe(), Cohort(sweep.evaluation, sweep.evaluation, [], {}, [])
    monkeypatch.setattr(Cohort, "recipes", lambda _: [recipe])

    def span_with(length):
        return recipe.span(cohort.amended({"lengths": [length], "extensions": []}))

    assert recipe.span(sweep.evaluation) == span_with(100) == 512 and span_with(600) == 600

    def is_noted(changes):
        notes = notes_on(expand(CONFIG, text | changes), [], [], [])
        return any("eval.examples has no effect" in note for note in notes)

    assert is_noted({"eval.tokens": 512}) and not is_noted({})
    assert not is_noted({"eval.tokens": 512, "eval.examples": 512})


def test_specs_keep_their_commas_on_the_command_line():
    specs = ["yarn(factor=4, beta_fast=8)", "ntk(layers=[0,1])+sharper"]
    for asked in (specs[:1], specs):
        words = ["plan", "--config", "quickstart", f"--config.eval.extensions={','.join(asked)}"]
        value = parse(words).overrides["eval.extensions"]
        assert (value if isinstance(value, list) else [value]) == asked
    found = parse(["evaluate", "--workdir", "w", "--extend", *specs, "--extend", "ntk,yarn"]).extend
    assert found == [specs[:1], specs[1:], ["ntk", "yarn"]]


def test_a_plan_counts_the_extensions_that_fit():
    def planned(encoding, *extensions):
        return plan(CONFIG, {"encoding": encoding, "eval.extensions": extensions})

    plain, extended = planned("rope"), planned("rope", "yarn", "yarn(factor=4)", "ntk")
    assert extended.scoring_compiles == 3 * plain.scoring_compiles
    assert extended.core_seconds > plain.core_seconds
    assert planned("alibi", "yarn") == planned("alibi")
