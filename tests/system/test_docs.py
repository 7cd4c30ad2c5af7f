"""The docs describe the code as it is, and their examples run as printed."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual import ROOT, blocks
from tiny import TINY, run_command

from pe_research.runs.config import DEFAULTS
from pe_research.runs.plugins import use_plugins
from pe_research.sweep.expansion import expand
from pe_research.tasks import View, parse_task

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/**/README.md")]


def test_the_catalogue_is_up_to_date():
    generate = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generate["PAGE"].read_text() == generate["page"](), "run `make docs`"


def test_every_key_is_documented_with_its_default():
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", (ROOT / "docs/configs.md").read_text(), re.M)
    assert {key: json.loads(text) for key, text in rows} == json.loads(json.dumps(DEFAULTS))


def test_every_json_example_is_a_config():
    examples = [json.loads(text) for page in PAGES for text in blocks(page, "json")]
    assert examples and all(len(expand(example).runs) > 1 for example in examples)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("docs/encodings.md", "(8, 10, 4, 8)"),
        pytest.param("docs/results.md", "rope", marks=pytest.mark.slow),
    ],
)
def test_the_last_python_example_runs(page, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(blocks(page, "python")[-1])
    runpy.run_path("example.py")
    assert printed in capsys.readouterr().out


def test_the_statistics_example_runs(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(ROOT)
    (tmp_path / "example.py").write_text(blocks("docs/statistics.md", "python")[0])
    runpy.run_path(str(tmp_path / "example.py"))
    assert "| mean over tasks | 0." in capsys.readouterr().out


def test_the_image_task_is_what_it_says(tmp_path):
    (tmp_path / "taller.py").write_text(blocks("docs/images.md", "python")[0])
    use_plugins([tmp_path / "taller.py"])
    view = View((8, 8), (12, 16), 4, "canvas")
    images, labels = parse_task("taller").batch("test", 0, 0, 50, view)
    heights, widths = images[:, :, 0].sum((1, 2)), images[:, 0].sum((1, 2))
    assert images.shape == (50, 12, 16, 1) and (labels[:, 0] == (heights > widths)).all()
    assert 0 < labels.mean() < 1


@pytest.mark.slow
def test_the_tutorial_runs_as_printed(tmp_path):
    names = re.findall(r"Save this as `(.*?)`", (ROOT / "docs/tutorial.md").read_text())
    for name, source in zip(names, blocks("docs/tutorial.md", "python"), strict=True):
        (tmp_path / name).write_text(source)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = "".join(blocks("docs/tutorial.md", "sh"))
    printed = subprocess.check_output(
        ["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    for text in ("every law holds", "log_bias(start=1.0)", "6 runs: 6 done", "9 runs: 9 done"):
        assert text in printed


@pytest.mark.slow
def test_the_tutorial_method_trains_in_a_fork(tmp_path):
    shutil.copytree(ROOT / "pe_research", tmp_path / "pe_research")
    (tmp_path / "pe_research/encodings/log_bias.py").write_text(
        blocks("docs/tutorial.md", "python")[0]
    )
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"encoding": "log_bias"}))
    result = run_command("sweep", "--config", "config.json", "--workdir", "out", cwd=tmp_path)
    assert "2 runs: 2 done" in result.stdout, result.stderr
