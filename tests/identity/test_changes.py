"""An edit that changes no number stops nothing. Any other is noticed, and its part is named."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from editing import edit, files
from tiny import run_command

import pe_research
from pe_research.errors import UsageError
from pe_research.identity import source
from pe_research.identity.probe import Prober
from pe_research.models.answering import Decoder
from pe_research.sweep import evaluate, load, run_sweep, status
from pe_research.training.recipe import Recipe

pytestmark = pytest.mark.usefixtures("no_figures")
CONFIG = {
    "task": "reverse_string",
    "encoding": "rope",
    "model": {"layers": 1, "width": 8, "heads": 2},
    "train": {"steps": 8, "batch_size": 4, "max_length": 4},
    "eval": {"lengths": [4, 12], "examples": 8, "splits": ["test"]},
}
PLUGIN = """
import dataclasses
import jax
import jax.numpy as jnp
from pe_research.core import Encoding
from pe_research.tasks import Task

@dataclasses.dataclass(frozen=True)
class Slope(Encoding):
    name = "slope"
    reads = ("distance",)

    def init_layer(self, key, dims):
        return {"slope": jnp.zeros((dims.heads, 1, 1))}

    def bias(self, params, q, k, ctx):
        apart = jnp.abs(ctx.distance[..., 0])
        return -params["slope"] * apart

@dataclasses.dataclass(frozen=True)
class First(Task):
    name = "first"
    input_vocab = output_vocab = 5

    def sample(self, key, n, capacity):
        return jax.random.randint(key, (capacity,), 0, 5)

    def solve(self, prompt, n):
        return prompt[:1]
"""
MINE = {"task": "first", "encoding": "slope"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory, no_figures):
    root = tmp_path_factory.mktemp("originals")
    (root / "mine.py").write_text(PLUGIN)
    run_sweep(CONFIG, root / "plain", workers=1)
    run_sweep(CONFIG, root / "plugged", MINE, plugins=[root / "mine.py"], workers=1)
    return root


@pytest.fixture
def workdir(originals, tmp_path):
    return shutil.copytree(originals / "plain", tmp_path / "out")


def test_unchanged_code_is_not_probed(workdir, originals, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr(Prober, "measure", lambda *_: pytest.fail("It was probed."))
    run_id = run_sweep(CONFIG, workdir, plugins=[originals / "mine.py"]).runs.run_id[0]
    assert not evaluate(workdir).failed and load(workdir, run_id)


def test_an_edit_that_changes_no_number_is_probed_once_in_silence(
    workdir, tmp_path, trained, monkeypatch, capsys
):
    edit(monkeypatch)
    runs = run_sweep(CONFIG, workdir, {"sweep.seed": [0, 1]}, workers=1).runs
    assert {tuple(seeds) for seeds, *_ in trained} == {
        (1,)
    } and "chang" not in capsys.readouterr().err
    assert runs.code.nunique() == 1 and set(runs.status) == {"done"}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr(Prober, "measure", lambda *_: pytest.fail("It was probed again."))
    run_sweep(CONFIG, workdir)


@pytest.mark.parametrize("part", ["model", "update"])
def test_a_changed_part_stops_every_use_of_old_runs(workdir, monkeypatch, part):
    edit(monkeypatch, part)
    before, message = files(workdir), f"the {part} of reverse_string / rope"
    # New seeds would be pooled with the old, and another encoding ranked against them.
    for overrides in ({}, {"seed": 5}, {"encoding": "alibi"}):
        with pytest.raises(UsageError, match=f"{message}.*--keep-changed.*--retrain-changed"):
            run_sweep(CONFIG, workdir, overrides)
    with pytest.raises(UsageError, match=message):
        evaluate(workdir, lengths=[6])
    with pytest.raises(UsageError, match=message):
        load(workdir, status(workdir).run_id[0])
    assert files(workdir) == before


@pytest.mark.slow
def test_a_change_of_decoding_or_of_a_metric_is_noticed(tmp_path, monkeypatch):
    changes = {"task": "copy", "model.kind": "decoder"}
    run_sweep(CONFIG, tmp_path, changes, workers=1)
    measure = Recipe.measure

    def teacher_forced(self, *arguments):
        logits = self.logits(*arguments)
        return logits, logits.argmax(-1)

    def never_exact(*arguments):
        return measure(*arguments).at[2].set(0)

    for target in [(Decoder, "predict", teacher_forced), (Recipe, "measure", never_exact)]:
        with monkeypatch.context() as patch, pytest.raises(UsageError, match="the scoring of copy"):
            edit(patch)
            patch.setattr(*target)
            run_sweep(CONFIG, tmp_path, changes)


@pytest.mark.slow
def test_extended_scores_are_kept_with_their_runs(workdir, monkeypatch):
    before = evaluate(workdir, "ntk", workers=1).curves
    edit(monkeypatch, "model")
    for choice in ("keep", "refuse"):
        assert run_sweep(CONFIG, workdir, changed_code=choice).curves.equals(before)


@pytest.mark.slow
def test_a_stored_plug_in_that_no_longer_loads_stops_no_other_sweep(
    originals, tmp_path, monkeypatch
):
    workdir = shutil.copytree(originals / "plugged", tmp_path / "out")
    next(workdir.glob("plugins/*/*")).write_text("import absent_module")
    edit(monkeypatch)
    assert not run_sweep(CONFIG, workdir, workers=1).failed


@pytest.mark.slow
def test_the_user_keeps_or_retrains_changed_runs(workdir, trained, monkeypatch):
    before = (workdir / "curves.csv").read_bytes()
    with monkeypatch.context() as patch:
        edit(patch, "model")
        run_sweep(CONFIG, workdir, changed_code="keep")
        edit(patch)  # What was kept stays so through a later harmless edit.
        run_sweep(CONFIG, workdir)
    run_sweep(CONFIG, workdir, changed_code="retrain")  # The first code is back.
    assert not trained and (workdir / "curves.csv").read_bytes() == before

    edit(monkeypatch, "model")
    other = {"seed": 1, "eval.lengths": [3]}
    curves = run_sweep(CONFIG, workdir, other, changed_code="retrain", workers=1).curves
    assert sorted(seeds for seeds, *_ in trained) == [[0], [1]]
    assert curves.groupby("seed").x.agg(set).tolist() == [{4, 12}, {3}]
    assert len(list(workdir.glob("retired/*/weights"))) == 1
    assert not set(before.splitlines()) <= set((workdir / "curves.csv").read_bytes().splitlines())
    run_sweep(CONFIG, workdir)


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("apart", "far", None),
        ('-params["slope"] * apart', '-(apart * 3 * params["slope"]) / 3', None),
        ("prompt[:1]", "(prompt[:1] + 1) % 5", "data"),
        ("prompt[:1]", "prompt[:1] * (n < 5)", "test data"),
        ("* apart", "* jnp.minimum(apart, 8)", "model"),  # Only beyond the training length.
        ("jnp.zeros(", "0.1 + jnp.zeros(", "model"),
        ('-params["slope"]', '-jax.lax.stop_gradient(params["slope"])', "update"),
        ("* apart", "* apart * (1 + (ctx.step > 6))", "update"),
        ('name = "slope"', 'name = "slope"\n    version = 1', "declared version"),
    ],
)
def test_an_edited_plug_in_is_judged_by_its_numbers(originals, tmp_path, trained, old, new, part):
    workdir = shutil.copytree(originals / "plugged", tmp_path / "out")
    assert old in PLUGIN
    (tmp_path / "renamed.py").write_text(PLUGIN.replace(old, new))
    if part:
        with pytest.raises(UsageError, match=f"in the {part} of first / slope"):
            run_sweep(CONFIG, workdir, MINE, plugins=[tmp_path / "renamed.py"])
    else:
        assert not run_sweep(CONFIG, workdir, MINE, plugins=[tmp_path / "renamed.py"]).failed
    assert not trained


@pytest.mark.slow
def test_an_edit_to_data_that_a_task_does_not_declare_is_noticed(tmp_path):
    table, rows = tmp_path / "labels.txt", np.arange(5000) % 5
    answer = f"jnp.asarray(np.loadtxt({str(table)!r}, int))[prompt[:1]]"
    (tmp_path / "mine.py").write_text("import numpy as np" + PLUGIN.replace("prompt[:1]", answer))
    sweep = functools.partial(
        run_sweep, CONFIG, tmp_path / "out", MINE, plugins=[tmp_path / "mine.py"]
    )
    np.savetxt(table, rows, "%d")
    assert not sweep(workers=1).failed and not sweep().failed
    np.savetxt(table, np.append(rows[:-1], 0), "%d")  # No batch of the probe reaches this row.
    with pytest.raises(UsageError, match="the data of first / slope"):
        sweep()


def test_runs_of_a_plug_in_that_is_not_given_are_checked_too(originals, tmp_path, monkeypatch):
    workdir = shutil.copytree(originals / "plugged", tmp_path / "out")
    edit(monkeypatch, "model")
    with pytest.raises(UsageError, match="the model of first / slope"):
        run_sweep(CONFIG, workdir)


def test_an_edit_that_this_process_has_not_imported_is_refused(workdir, monkeypatch):
    monkeypatch.setitem(source._IMPORTED, "models/block.py", "")
    with pytest.raises(UsageError, match=r"block\.py has changed.*Restart"):
        run_sweep(CONFIG, workdir)


@pytest.mark.slow
def test_real_edits_to_a_fork_and_to_a_file_that_a_plug_in_imports(tmp_path, monkeypatch):
    fork = shutil.copytree(Path(pe_research.__file__).parent, tmp_path / "pe_research")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"encoding": "rope+slope"}))
    (tmp_path / "helper.py").write_text("SCALE = 1\n")
    (tmp_path / "mine.py").write_text(
        "import helper" + PLUGIN.replace("* apart", "* apart * helper.SCALE")
    )
    command = "sweep", "--config=config.json", "--workdir=out", "--plugin=mine.py", "--workers=1"

    def sweep_after(path, old, new):
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new))
        ran = run_command(*command, cwd=tmp_path)
        path.write_text(text)
        return ran.returncode, ran.stderr

    assert run_command(*command, cwd=tmp_path).returncode == 0
    (fork / "tasks/chomsky/stack.py").rename(fork / "tasks/chomsky/moved.py")
    exit_status, said = sweep_after(
        fork / "encodings/sequence/rope.py", "UsageError(", "UsageError('Oh. ' + "
    )
    assert exit_status == 0 and "0 to do" in said
    for path, old, new in [
        (fork / "models/parts.py", "nn.relu", "nn.gelu"),
        (tmp_path / "helper.py", "1", "1.5"),
    ]:
        exit_status, said = sweep_after(path, old, new)
        assert exit_status == 2 and "the model of reverse_string / rope+slope" in said
