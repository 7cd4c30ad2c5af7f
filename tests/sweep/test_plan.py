"""`pe-research plan` counts exactly, estimates fairly, and neither trains nor writes."""

import cProfile
import importlib.util
import pstats

import jax
import numpy as np
import pytest
from corpora import prose
from tiny import TINY, VIT, members_of, recipe_of

from pe_research.cli import main
from pe_research.core import make_key
from pe_research.errors import UsageError
from pe_research.sweep import plan, run_sweep
from pe_research.sweep.expansion import expand
from pe_research.training import memory
from pe_research.training.buckets import evaluation_buckets, forward_seconds
from pe_research.training.cost import unit_cost
from pe_research.training.devices import DeviceBudget, fit
from pe_research.training.evaluation import Evaluator
from pe_research.training.population import Population
from pe_research.training.settings import EvalSettings
from pe_research.training.step import batch_loss
from pe_research.training.targets import Target, most_that_fit

FIELD = {
    "task": "rings",
    "encoding": "none",
    "model": {"kind": "field"},
    "eval": {"resolutions": [64]},
}

PLUGIN = """\
import dataclasses
import jax.numpy as jnp
from pe_research.core import Encoding

@dataclasses.dataclass(frozen=True)
class Heavy(Encoding):
    name = "heavy"

    def init(self, key, dims):
        return {"table": jnp.zeros(SIZE)}

    def embed(self, params, x, ctx):
        return x + params["table"][0]
"""


def test_the_study_is_planned_without_compiling_or_writing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("compiled"))
    assert main(["plan", "--config", "randomized_study"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith("Runs 4,950 Units 165 Compiles 3,300 to train")
    assert all(word in printed for word in ("Estimates Memory", "Disk", "Time"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("axis", ["seed", "train.length_seed"])  # Larger units, or more programs.
def test_ten_times_the_runs_take_at_most_ten_times_the_calls(axis):
    def calls(count):
        with cProfile.Profile() as profile:
            assert plan(TINY, {"sweep": {axis: list(range(count))}}).runs == count
        return pstats.Stats(profile).total_calls

    calls(1)  # Fills the caches.
    assert calls(500) <= 10 * calls(50)


def test_the_command_takes_overrides_and_plugins(tmp_path, capsys):
    (tmp_path / "heavy.py").write_text(PLUGIN.replace("SIZE", "25_000_000"))
    words = ["plan", "--config", "quickstart", "--config.encoding=heavy"]
    assert main(words) == 2
    assert main([*words, "--plugin", str(tmp_path / "heavy.py")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Runs 3 Units 1" in printed and "Disk 300." in printed  # Three tables of 100 MB.

    (tmp_path / "heavy.py").write_text(PLUGIN)
    with pytest.raises(UsageError, match=r"heavy\.py, line 10: NameError"):
        plan(TINY, {"encoding": "heavy"}, plugins=[tmp_path / "heavy.py"])


@pytest.mark.parametrize(
    "changes",
    [
        {"encoding": "learned+t5", "model__layers": 2, "task": "modular_arithmetic"},
        {"encoding": "fire", "model__kind": "decoder", "model__norm": "pre", "task": "reverse"},
        {"model__block": "gpt2", "task": "modular_arithmetic"},
        {"model__block": "gpt2(head_bias=True)", "model__kind": "decoder", "train__loss_on": "all"},
        {"model__block": "llama", "model__kind": "decoder", "task": "modular_arithmetic"},
    ],
)
def test_weights_are_counted_exactly(changes):
    recipe = recipe_of(**changes)
    weights = jax.eval_shape(recipe.model.init, jax.random.key(0))
    assert memory.weight_bytes(recipe) == sum(4 * leaf.size for leaf in jax.tree.leaves(weights))


def test_the_cost_of_training_includes_its_padding():
    recipe, scoring = recipe_of(), EvalSettings(lengths=(4,))
    per_step = 3 * recipe.train.batch_size * recipe.train.steps * 2
    one, each = (unit_cost(recipe, 2, scoring, buckets).training for buckets in (1, 6))
    assert one == pytest.approx(per_step * forward_seconds(recipe, 6))
    unpadded = sum(forward_seconds(recipe, length) for length in range(1, 7)) / 6
    assert each == pytest.approx(per_step * unpadded)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (TINY, {"train.max_length": 30}),
        (TINY, {"train.max_length": 30, "model.kind": "decoder", "task": "reverse"}),
        (VIT, {}),
        (FIELD, {}),
    ],
    ids=["encoder", "decoder", "vit", "field"],
)
def test_every_kind_of_model_is_priced_near_the_compiler_s_count(config, changes):
    larger = {"encoding": "none", "model.layers": 4, "model.width": 128}
    recipe = expand(config, larger | changes).runs[0].recipe()
    size, count, key = recipe.trained[-1], recipe.train.batch_size, make_key(0)
    loss = jax.jit(lambda weights, batch: batch_loss(recipe, size, weights, batch, key, 0))
    weights = jax.eval_shape(recipe.model.init, key)
    counted = loss.lower(weights, memory.batch_shapes(recipe)).cost_analysis()
    assert 2 / 3 < count * recipe.forward_flops(size) / counted["flops"] < 3 / 2


def test_near_lengths_share_a_program_however_much_there_is_to_score():
    recipe = recipe_of()
    groups = evaluation_buckets(recipe, range(1, 501), passes=10**12)
    assert len(groups) < 50
    assert all(
        forward_seconds(recipe, g[0]) >= 0.8 * forward_seconds(recipe, g[-1]) for g in groups
    )


@pytest.mark.parametrize(
    ("name", "chips", "chips_per_host"),
    [
        ("v5e-8", 8, 8),
        ("v5litepod-16", 16, 4),
        ("V6E-1", 1, 1),
        ("v4-8", 4, 4),
        ("v5p-512", 256, 4),
    ],
)
def test_targets_go_by_their_cloud_names(name, chips, chips_per_host):
    target = Target.named(name)
    assert (target.chips, target.chips_per_host) == (chips, chips_per_host)


@pytest.mark.parametrize("name", ["v5e-9", "h100", ""])
def test_an_unknown_target_is_refused_with_the_choices(name, capsys):
    assert main(["plan", "--config", "quickstart", "--target", name]) == 2
    message = capsys.readouterr().err
    assert f"Unknown target {name!r}" in message and "v5e-8" in message


def test_a_missing_compiler_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install -e '\.\[tpu\]'"):
        plan(TINY, target="v5e-8")


@pytest.mark.parametrize(
    ("bytes_with", "compiled", "expected"),
    [
        (lambda n: 10 * n, 100, 100),
        (lambda n: 50 + 10 * n, 95, 95),
        (lambda n: n, 128, 1000),  # Too many to compile.
        (lambda n: 100 * n if n < 8 else float("inf"), 7, 7),  # The compiler refuses.
        (lambda n: 600 * n, 1, 1),
    ],
)
def test_the_search_comes_near_the_limit_and_never_passes_it(bytes_with, compiled, expected):
    found = most_that_fit(bytes_with, 1, bytes_with(1), 1000)
    assert 0.95 * compiled <= found[0] <= compiled and 0.95 * expected <= found[1] <= expected


def test_a_population_that_the_compiler_refuses_goes_in_passes():
    program = jax.jit(lambda: 0).lower().compile()

    def refusing(above, error="RESOURCE_EXHAUSTED: hbm"):
        def compile_for(placement):
            if placement.size > above:
                raise jax.errors.JaxRuntimeError(error)
            return program

        return fit(compile_for, 30, 8, DeviceBudget(1e9)).placement.size

    assert refusing(above=9) == 8
    for arguments in [(0,), (9, "INTERNAL: another fault")]:
        with pytest.raises(jax.errors.JaxRuntimeError):
            refusing(*arguments)


@pytest.mark.slow
def test_counts_and_disk_are_those_of_a_real_sweep(tmp_path, monkeypatch):
    changes = {"sweep.seed": list(range(8)), "engine.population": 3, "encoding": "rope"}
    changes |= {"engine.buckets": 2}
    changes |= {"model.dropout": 0.0, "model.width": 32, "train.steps": 100}
    changes |= {"train.checkpoint_every": 100, "eval.lengths": list(range(1, 21))}
    programs, compile_ = set(), jax.stages.Lowered.compile

    def recording(lowered, *options):
        programs.add(lowered.as_text())
        return compile_(lowered, *options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", recording)
    runs, planned = run_sweep(TINY, tmp_path, changes, workers=1).runs, plan(TINY, changes)

    assert (planned.runs, planned.units) == (len(runs), runs.unit.nunique()) == (8, 3)
    training = sum("train_members" in text.partition("\n")[0] for text in programs)
    assert planned.training_compiles == training == 2  # Units of 3, 3 and 2 runs share them.
    assert planned.scoring_compiles == len(programs) - training
    disk = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert planned.disk_bytes == pytest.approx(disk, rel=0.25)


@pytest.mark.slow
def test_memory_is_within_a_factor_of_two_of_the_cpu_compilers():
    recipe = recipe_of(
        encoding="sinusoidal", model__layers=2, train__batch_size=64, train__max_length=40
    )
    program = Population(recipe, members_of([0, 1]), (40,), DeviceBudget(1e12)).program()
    assert 0.5 < 2 * memory.training_bytes(recipe) / program.bytes_needed < 2


def test_a_coordinate_network_s_memory_is_within_a_factor_of_two_as_well():
    scoring = EvalSettings(resolutions=(64,), examples=4096, batch_size=4096)
    recipe = expand(FIELD, {"train.batch_size": 1024}).runs[0].recipe()
    program = Population(recipe, members_of([0, 1]), recipe.trained, DeviceBudget(1e12)).program()
    assert 0.5 < 2 * memory.training_bytes(recipe) / program.bytes_needed < 2

    weights = jax.eval_shape(jax.vmap(lambda seed: recipe.model.init(make_key(seed))), np.arange(2))
    program = Evaluator(recipe, scoring, DeviceBudget(1e12)).program(weights, 64)
    assert 0.5 < 2 * memory.scoring_bytes(recipe, scoring) / program.bytes_needed < 2


def test_the_disk_estimate_counts_scores_by_position(tmp_path):
    (tmp_path / "a.txt").write_text(prose(8000))
    task = f"text(path={str(tmp_path / 'a.txt')!r})"
    config = {"task": task, "encoding": "none", "model": {"kind": "decoder"}}
    config["eval"] = {"lengths": [16, 64], "tokens": 64}
    whole, sliding = (plan(config, {"eval.windows": [w]}) for w in ("non_overlapping", "sliding"))
    rows = (16 + 32) * 2 * 2  # For two splits and two metrics.
    assert 100 < (whole.disk_bytes - sliding.disk_bytes) / rows - len(task) < 250
