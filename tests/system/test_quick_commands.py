"""What the command does without JAX, and what it does without an accelerator."""

import json
import os
import shutil
import subprocess
import sys

import jax
import pytest
from manual import ROOT
from tiny import run_command

from pe_research import core, models, sweep
from pe_research.cli import main, output
from pe_research.errors import StorageError
from pe_research.runs.plugins import blaming_plugins, use_plugins
from pe_research.workdir.store import Workdir

SLOW_TO_IMPORT = {"jax", "jaxlib", "flax", "optax", "orbax", "pandas", "matplotlib", "gcsfs"}
SCRIPT = """
import contextlib, io, json, sys
from pe_research.cli import main

for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
    print(json.dumps([status, text.getvalue(), [name.split(".")[0] for name in sys.modules]]))
"""
MISTAKES = {
    "--config=absent.py": "There is no config file",
    "--config=quikstart": "Did you mean 'quickstart'",
    "--config=broken.json": "Cannot read broken.json",
    "--config=broken.py": "broken.py, line 2: ZeroDivisionError",
    "--config=misspelt.json": "Did you mean 'train.steps'",
    "--config.train.stepz=3": "Did you mean 'train.steps'",
    "--config.steps=3": "belongs at train.steps",
    "--config.train.steps=many": "must be a whole number",
    "--config.model.dropout=2": "below 1",
    "--config.sweep.seed=0,-1": "from 0 to",
    "--config.encoding=rope(": "Cannot read the encoding",
    "--config.task=reverse(3)": "Cannot read the task",
    "--config.eval.extensions=yarn(4)": "Cannot read the extension",
    "--config.model.block=llama(qk_nrom=True)": "Did you mean 'qk_norm'",
    "--config.model.block=llama(mlp='silu')": "Unknown mlp",
    "--config.train.optimizer=adamww": "Did you mean 'adamw'",
    "--config.model.heads=7": "must be a multiple of model.heads",
    "--config.train.warmup_steps=99999": "must be below train.steps",
    "--config.eval.stride=3": "has no effect",
    "--config.wandb.project=a/b": "Leave out",
    "--config.engine.max_runs=2": "the limit is 2",
}


def without_slow_imports(commands, folder):
    """The status and the output of each. They share a new process."""
    script = [sys.executable, "-c", SCRIPT, json.dumps(commands)]
    ran = subprocess.run(script, capture_output=True, text=True, cwd=folder)
    assert ran.returncode == 0, ran.stderr
    for words, line in zip(commands, ran.stdout.splitlines(), strict=True):
        status, text, modules = json.loads(line)
        assert not SLOW_TO_IMPORT.intersection(modules), words
        yield status, text


def test_help_imports_nothing_slow(tmp_path):
    commands = [["--help"], *([name, "--help"] for name in ["status", *output.COMMANDS])]
    for status, text in without_slow_imports(commands, tmp_path):
        assert status == 0 and text.startswith("usage: pe-research")


@pytest.mark.parametrize("command", [["plan"], ["sweep", "--workdir=out"]])
def test_a_mistake_in_a_config_is_refused_before_jax_is_imported(command, tmp_path):
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "broken.py").write_text("def get_config():\n    return 1 / 0\n")
    (tmp_path / "misspelt.json").write_text('{"train": {"stepz": 3}}')
    commands = [[*command, "--config=quickstart", mistake] for mistake in MISTAKES]
    results = without_slow_imports(commands, tmp_path)
    for (status, text), expected in zip(results, MISTAKES.values(), strict=True):
        assert status == 2 and expected in text


def test_a_config_file_is_run_once(tmp_path, capsys):
    (tmp_path / "loud.py").write_text("print('Run.')\nget_config = lambda: {'task': 'absent'}\n")
    assert main(["plan", "--config", str(tmp_path / "loud.py")]) == 2
    assert capsys.readouterr().out == "Run.\n"


def test_status_imports_nothing_slow(tmp_path):
    """The workdir has two units of one run. The first is done, and the second is waiting."""
    stored = ROOT / "tests/formats/2/plugin/workdir"
    folders = [shutil.copytree(stored, tmp_path / name) for name in "abc"]
    done, running, failed = (Workdir.open(folder).units()[0] for folder in folders)
    running.done.remove()
    failed.done.remove()
    failed.failed.write({"error": "ValueError: no", "traceback": ""})
    with running.lease():
        commands = [["status", f"--workdir={folder}"] for folder in folders]
        results = list(without_slow_imports(commands, tmp_path))
    steps, record = done.first_run.settings["train.steps"], f"units/{done.id}/failed.json"
    line = "2 runs: {} done, 0 diverged, {} running, {} failed, 1 waiting\n".format
    assert results == [
        (0, line(1, 0, 0)),
        (0, line(0, 1, 0) + f"running: {done}, saved at step {steps}/{steps}\n"),
        (0, line(0, 0, 1) + f"failed: {done}: ValueError: no (see {record})\n"),
    ]


@pytest.mark.parametrize("package", [core, models, sweep])
def test_a_lazy_package_has_all_its_names(package):
    assert set(package.__all__) <= set(dir(package))
    assert all(callable(getattr(package, name)) for name in package.__all__)


def test_a_bucket_that_is_away_gives_69_and_one_line(monkeypatch, capsys):
    def away(*_):
        raise StorageError("gs://bucket: 503\nService Unavailable.")

    monkeypatch.setattr(Workdir, "open", away)
    assert main(["status", "--workdir=gs://bucket"]) == 69
    expected = "pe-research: gs://bucket: 503 Service Unavailable. Run the command again later.\n"
    assert capsys.readouterr().err == expected


def test_a_bucket_that_is_away_is_not_blamed_on_a_plugin():
    use_plugins([ROOT / "tests/formats/2/plugin/mine.py"])
    with pytest.raises(StorageError), blaming_plugins():
        raise StorageError("gs://bucket: 503")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("plan --config=quickstart --config.encoding=rope --config.model.dtype=bfloat16", 0),
        ("list tasks", 0),
        ("sweep --config=quickstart --workdir=out", 2),
    ],
)
def test_a_command_that_trains_nothing_never_starts_the_accelerator(command, status, tmp_path):
    """JAX raises as soon as it starts this one, as it does on a TPU that a sweep holds."""
    environment = os.environ | {"JAX_PLATFORMS": "taken"}
    ran = run_command(*command.split(), cwd=tmp_path, env=environment)
    assert ran.returncode == status and ("'taken'" in ran.stderr) == bool(status), ran.stderr


@pytest.mark.parametrize(
    ("command", "platforms"),
    [
        ("plan --config=quickstart", "cpu"),
        ("list encodings", "cpu"),
        ("check rope", "cpu"),
        ("report --workdir=out", "cpu"),
        ("upload --workdir=out", "cpu"),
        ("export --workdir=out --run=0 --to=model", "cpu"),
        ("export --workdir=out --run=0 --to=model --extend=longrope", "cuda,cpu"),
        ("sweep --config=quickstart --workdir=out", "cuda,cpu"),
        ("work --assignment=assignment.json --rank=0", "cuda,cpu"),
        ("evaluate --workdir=out", "cuda,cpu"),
        ("inspect --workdir=out --run=0", "cuda,cpu"),
    ],
)
def test_only_commands_that_train_or_score_may_have_the_accelerator(
    command, platforms, monkeypatch
):
    monkeypatch.setitem(output.COMMANDS, command.split()[0], lambda _: 0)
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cuda,cpu")
    try:
        assert main(command.split()) == 0 and jax.config.jax_platforms == platforms
    finally:
        jax.config.update("jax_platforms", before)
