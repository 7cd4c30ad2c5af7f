"""`export`, from a workdir to a folder that loads elsewhere."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from checkpoints import LLAMA, checkpoint_logits, write_checkpoint
from corpora import BPE, prose, saved
from manual import ROOT, example
from pictures import encoded, noise, write
from safetensors.numpy import load_file, save_file

from pe_research.cli import main
from pe_research.errors import CodeChanged, UsageError
from pe_research.pretrained import open_checkpoint
from pe_research.runs.plugins import use_plugins
from pe_research.sweep import export, exporting, load, run_sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]

TEXT = "the naïve θάλασσα 🙂 sat."
SMALL = {"model.layers": 1, "model.width": 16, "model.heads": 2}
DECODER = SMALL | {"model.kind": "decoder", "model.block": "llama", "encoding": "rope"}
SEQUENCES = {"train.max_length": 8, "eval.lengths": [8]}


def trained(folder, settings, plugins=()):
    """A workdir, and the id of its one run."""
    short = {"train.steps": 2, "train.batch_size": 2, "eval.examples": 2, "eval.splits": ["test"]}
    results = run_sweep({}, folder / "out", short | settings, plugins=plugins, workers=1)
    assert not results.failed
    return folder / "out", results.runs.run_id.item()


def text_task(folder, options=""):
    write(folder, {"data/corpus.txt": prose(3000).encode()})
    return f"text(path={str(folder / 'data/corpus.txt')!r}{options})"


def moved_alone(folder, export):
    """The export in another place, with all else gone."""
    moved = shutil.move(export.folder, folder / "elsewhere")
    for name in ("out", "data"):
        shutil.rmtree(folder / name, ignore_errors=True)
    use_plugins([])
    return moved


def encode(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text).ids


@pytest.fixture(scope="module")
def run(tmp_path_factory, no_figures):
    return trained(tmp_path_factory.mktemp("run"), DECODER | SEQUENCES | {"task": "reverse_string"})


def command(run, to, *more):
    return main(["export", "--workdir", str(run[0]), "--run", run[1], "--to", str(to), *more])


def test_an_extended_llama_is_written_for_the_library(run, tmp_path, capsys):
    assert command(run, tmp_path / "a/b", "--extend", "linear(factor=3)") == 0
    printed = capsys.readouterr().out
    assert "transformers format" in printed and "LlamaForCausalLM" in printed
    assert "Id 2 starts a text or ends a prompt" in printed and "the first 2." in printed
    found = checkpoint_logits(open_checkpoint(tmp_path / "a/b"), [0, 1, 1, 2, 1, 1])[3:, :2]
    expected = load(*run, "linear(factor=3)").apply([0, 1, 1], [1, 1])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)
    generation = json.loads((tmp_path / "a/b/generation_config.json").read_text())
    assert generation["suppress_tokens"] == [2]
    assert len({file.stat().st_mode for file in (tmp_path / "a/b").iterdir()}) == 1
    with pytest.raises(UsageError, match=r"start_from='hf:.*--native"):
        load(tmp_path / "a/b")


@pytest.mark.parametrize(
    ("extension", "flags", "reason"),
    [
        ("", ["--native"], "that was asked for"),
        ("longrope", ["--extend", "longrope"], "has the encoding rope+longrope"),
    ],
)
def test_the_native_format_loads_here(run, extension, flags, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my_model").mkdir()
    assert command(run, "my_model", *flags) == 0
    printed = capsys.readouterr().out
    assert "native format" in printed and reason in printed
    Path("load_export.py").write_text(example("load_export.py"))
    found, expected = runpy.run_path("load_export.py")["model"], load(*run, extension)
    np.testing.assert_array_equal(found.apply([0, 1] * 12), expected.apply([0, 1] * 12))
    assert found.settings == expected.settings


def test_nothing_is_overwritten_or_left_half_written(run, tmp_path, monkeypatch, capsys):
    write(tmp_path, {"full/notes.txt": b"mine", "file": b"mine"})
    for name in ("full", "file"):
        assert command(run, tmp_path / name) == 2
        assert "nothing is overwritten" in capsys.readouterr().err
    assert command((run[0], "no_such_run"), tmp_path / "new") == 2

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(exporting, "write_tensors", full_disk)
    assert command(run, tmp_path / "new") == 1
    monkeypatch.setattr(exporting, "write_tensors", lambda *_: write(tmp_path, {"late/a": b"mine"}))
    assert command(run, tmp_path / "late") == 1
    assert {path.name for path in tmp_path.iterdir()} == {"full", "file", "late"}
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [b"mine"] * 3


def test_an_export_that_no_longer_gives_its_logits_is_refused(run, tmp_path):
    folder = Path(export(*run, tmp_path / "model", native=True).folder)
    weights = load_file(folder / "model.safetensors")
    for scale in (2 * weights["final_norm:scale"], np.ones(3, "f")):
        save_file(weights | {"final_norm:scale": scale}, folder / "model.safetensors")
        with pytest.raises(CodeChanged, match="does not give the logits"):
            load(folder)
    for config, message in [(1, "is damaged"), (2, "Upgrade")]:
        (folder / "config.json").write_text(json.dumps({"pe_research_format": config}))
        with pytest.raises(UsageError, match=message):
            load(folder)
    with pytest.raises(UsageError, match="give a run id too"):
        load(run[0])


@pytest.mark.parametrize("tokenizer", ["bytes", "own", "checkpoint"])
def test_a_text_model_takes_its_tokenizer_along(tokenizer, tmp_path):
    settings = DECODER | {"task": text_task(tmp_path)}
    if tokenizer == "own":
        settings["task"] = text_task(tmp_path, f", tokenizer={saved(tmp_path / 'data', BPE)!r}")
    if tokenizer == "checkpoint":
        config = LLAMA | {"vocab_size": 270, "eos_token_id": 260, "bos_token_id": 260}
        saved(write_checkpoint(tmp_path / "data/start", config), BPE)
        settings = {"task": settings["task"], "train.start_from": f"hf:{tmp_path / 'data/start'}"}
    run = trained(tmp_path, settings | SEQUENCES)
    model = load(*run)
    logits, sample = model.apply(TEXT), model.sample(TEXT, 5)

    folder = Path(export(*run, tmp_path / "theirs").folder)
    found = checkpoint_logits(open_checkpoint(folder), encode(folder, TEXT))
    np.testing.assert_allclose(found[:, : logits.shape[1]], logits, rtol=0, atol=1e-4)
    native = load(moved_alone(tmp_path, export(*run, tmp_path / "ours", native=True)))
    np.testing.assert_array_equal(native.apply(TEXT), logits)
    assert native.sample(TEXT, 5) == sample


@pytest.mark.parametrize("kind", ["vit", "field"])
def test_a_model_of_images_loads_without_them(kind, tmp_path):
    images = noise(60, 8, 8, 3)
    write(tmp_path / "data", {f"{n % 3}/{n}.png": encoded(i) for n, i in enumerate(images)})
    settings = {"model.kind": kind, "train.resolution": 8, "eval.resolutions": [8]}
    if kind == "vit":
        task, prompt = f"images(path={str(tmp_path / 'data')!r})", images[0]
        settings |= SMALL | {"encoding": "learned_2d"}
    else:
        task, prompt = f"picture(path={str(tmp_path / 'data/0/0.png')!r})", [[0.1, 0.7]]
        settings |= {"model.layers": 1, "encoding": "fourier"}
    run = trained(tmp_path, settings | {"task": task})
    expected, found = load(*run).apply(prompt), export(*run, tmp_path / "model")
    assert found.format == "native" and expected.shape == (1, 3)
    np.testing.assert_array_equal(load(moved_alone(tmp_path, found)).apply(prompt), expected)


def test_plugins_are_copied_and_run_only_when_named(tmp_path):
    trace = tmp_path / "imported"
    sources = {name: example(name) for name in ("root_bias.py", "sandwich_block.py")}
    sources["root_bias.py"] += f"\nopen({str(trace)!r}, 'w').close()\n"
    write(tmp_path / "data", {name: text.encode() for name, text in sources.items()})
    plugins = [*(tmp_path / "data" / name for name in sources), ROOT / "tests/support/series.py"]
    settings = {"task": "reverse_string", "encoding": "root_bias", "model.block": "sandwich_norm"}
    run = trained(tmp_path, DECODER | SEQUENCES | settings, plugins)
    expected, found = load(*run).apply([0, 1, 1]), export(*run, tmp_path / "model")
    assert "has a `forward` of its own" in found.reason and "plugins=[" in found.notes[0]
    folder = moved_alone(tmp_path, found)
    copies = sorted((folder / "plugins").iterdir())
    assert {copy.name: copy.read_text() for copy in copies} == sources

    trace.unlink()
    copies[0].write_text(sources["root_bias.py"] + "# This process has not seen this text.\n")
    with pytest.raises(UsageError, match=r"if you trust them.*plugins/root_bias\.py"):
        load(folder)
    assert not trace.exists()
    np.testing.assert_array_equal(load(folder, plugins=copies).apply([0, 1, 1]), expected)
    assert trace.exists()


def test_a_folder_in_the_first_native_format_still_loads():
    """`load` compares the logits with those that were stored in it."""
    model = load(Path(__file__).with_name("native_1"))
    assert repr(model) == "<decoder with alibi+learned(max_position=16)>"


def test_a_model_of_characters_keeps_its_alphabet_in_both_formats(tmp_path):
    task = text_task(tmp_path, ", tokenizer='characters'")
    run = trained(tmp_path, DECODER | SEQUENCES | {"task": task})
    model, text = load(*run), (tmp_path / "data/corpus.txt").read_text()[:8]
    ids, expected = list(model._recipe.task.encode(text)), model.apply(text)
    assert export(*run, tmp_path / "theirs").format == "transformers"
    assert encode(tmp_path / "theirs", text) == [model._model.blank, *ids]
    moved = moved_alone(tmp_path, export(*run, tmp_path / "ours", native=True))
    np.testing.assert_array_equal(load(moved).apply(text), expected)
