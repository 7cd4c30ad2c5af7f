"""Encodings and tasks from a file of the user's."""

import json

import pytest
from manual import blocks
from tiny import TINY

from pe_research.cli import main
from pe_research.errors import UsageError
from pe_research.sweep import catalogue, report, run_sweep

METHOD, TASK = blocks("docs/tutorial.md", "python")
pytestmark = pytest.mark.usefixtures("no_figures")
CONFIG = TINY | {"task": "largest", "encoding": "randomized+log_bias", "sweep": {}}


def test_a_sweep_keeps_its_plug_ins_and_notices_edits(tmp_path):
    method, task, workdir = tmp_path / "my method.py", tmp_path / "task.py", tmp_path / "out"
    method.write_text(METHOD)
    task.write_text(TASK)

    def loss(**options):
        return run_sweep(CONFIG, workdir, plugins=[method, task], **options).training.loss.tolist()

    first = loss()
    assert {path.read_text() for path in workdir.glob("plugins/*/*")} == {METHOD, TASK}
    method.write_text(METHOD + "# A comment.\n")
    assert loss() == first
    method.write_text(METHOD.replace("log1p", "sqrt"))
    with pytest.raises(UsageError, match=r"the model of largest / randomized\+log_bias"):
        loss()
    assert loss(changed_code="retrain") != first

    with pytest.raises(UsageError, match=r"Unknown task 'largest'.*used --plugin"):
        run_sweep(CONFIG, workdir)
    assert report(workdir).scores.encoding.tolist() == ["randomized+log_bias"]


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig"])
def test_list_shows_a_plug_in_only_when_it_is_given(tmp_path, capsys, saved_as):
    (tmp_path / "method.py").write_text(METHOD, encoding=saved_as, newline="\r\n")
    assert main(["list", "encodings", "--json", "--plugin", str(tmp_path / "method.py")]) == 0
    listed = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}
    assert listed["log_bias"]["options"] == {"start": 1.0}
    assert "log_bias" not in [entry["name"] for entry in catalogue("encodings")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "Cannot read the plug-in"),
        ("x = (", "SyntaxError"),
        ("\nimport absent_module", "line 2: ModuleNotFoundError"),
        ("x = 1", "adds nothing"),
        (METHOD.replace('"log_bias"', '"rope"'), "both define 'rope'"),
        (METHOD.replace('"log_bias"', '"log-bias"'), "letters, digits and underscores"),
        (METHOD.replace("@dataclasses.dataclass(frozen=True)", ""), "needs @dataclasses"),
        (METHOD.replace("start: Positive = 1.0", "start: Positive"), "give each option a default"),
        (METHOD.replace('name = "', 'name: str = "'), "`name` no type"),
        (METHOD.replace('("distance",)', '"distance"'), "`reads` must be a tuple"),
        (METHOD.replace("def bias", "def bais"), "Did you mean `bias`"),
        (METHOD[: METHOD.index("    def init")], "overrides no hook"),
        (METHOD + "    def check(self, setup):\n        assert False", "line 24: AssertionError"),
        (METHOD.replace("Positive =", "'Absent' ="), "NameError"),
        (TASK.replace('"largest"', '"path"'), "both an encoding and a task"),
        (TASK.replace("def solve", "def answer"), "must define `sample` and `solve`"),
        (TASK.replace("input_vocab = output_vocab", "input_vocab"), "must set output_vocab"),
    ],
)
def test_a_bad_plug_in_is_refused(tmp_path, capsys, source, message):
    if source is not None:
        (tmp_path / "bad.py").write_text(source)
    arguments = ["--config", "quickstart", "--workdir", str(tmp_path / "out")]
    arguments += ["--config.encoding=log_bias"]
    assert main(["sweep", *arguments, "--plugin", str(tmp_path / "bad.py")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
