"""`bench`, from a spec to its card and its row."""

import dataclasses
import json
import shutil

import pytest
from corpora import prose
from manual import example
from suites import SMALL

from pe_research.bench import bench
from pe_research.bench.behaviour import behaviour, moved
from pe_research.bench.rows import file_name, folder_of, read_rows
from pe_research.bench.stages import Stages
from pe_research.bench.suite import Suite, floor_of
from pe_research.cli import main
from pe_research.core.spec import terms
from pe_research.errors import UsageError
from pe_research.runs.config import shipped_folder
from pe_research.sweep import report, run_sweep, status
from pe_research.sweep.expansion import expand
from pe_research.tasks import parse_task
from pe_research.workdir.store import Workdir

METHOD = example("log_bias.py")
TIED_TO_THE_RATE = {"together": [{"train": {"learning_rate": [0.1, 0.2], "clip_norm": [1, 2]}}]}
pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A suite's file, and a leaderboard with one row."""
    folder = tmp_path_factory.mktemp("bench")
    (folder / "small.json").write_text(json.dumps(SMALL))
    bench("ALiBi", folder / "alibi", **options(folder), add=True)
    return folder


def options(home):
    return {"suite": home / "small.json", "leaderboard": home / "rows", "workers": 1}


def flags(home):
    return [f"--{name}={value}" for name, value in options(home).items()]


def test_a_row_has_the_test_scores_of_new_seeds_at_the_rate_that_validation_chose(home):
    [row] = read_rows(home / "rows/small").values()
    swept = report(home / "alibi").curves.query("metric == 'accuracy'")
    swept = swept[swept.task.str.startswith("copy")]
    tuning = swept.query("split == 'validation'")
    means = tuning.groupby("learning_rate").value.mean()
    assert set(tuning.seed) == {0, 1} and means[2e-2] > means[1e-6]
    scored = swept.query("seed > 1").sort_values(["seed", "x"])
    own = row.curves.query("ability == 'copying' and split == 'test'")
    assert set(scored.learning_rate) == set(own.learning_rate) == {2e-2}
    assert own.value.tolist() == pytest.approx(scored.value.tolist(), abs=1e-5)
    assert row.spec == "alibi" and own.seed.tolist() == [2, 2, 3, 3]


@pytest.mark.slow
def test_a_plug_in_goes_through_a_launchers_sweeps_and_is_edited(home, tmp_path, capsys, trained):
    (plugin := tmp_path / "log_bias.py").write_text(METHOD)
    shared = [f"--workdir={tmp_path}/out", f"--plugin={plugin}"]
    command = ["bench", "log_bias", *shared, *flags(home)]
    for _ in range(2):
        trained.clear()
        assert main([*command[:-1], f"--config-to={tmp_path}/next.json"]) == 3 and not trained
        assert main(["sweep", f"--config={tmp_path}/next.json", *shared, "--workers=1"]) == 0
    trained.clear(), capsys.readouterr()
    assert main(command) == 0 and not trained
    assert "of 2" in (said := capsys.readouterr().out) and "alibi" in said
    assert set(status(tmp_path / "out").encoding) == {"log_bias"}
    written = {path.name for path in tmp_path.glob("out/bench/small/log_bias/*")}
    assert written == {"card.html", "card.pdf", "card.tex", "curves.csv"}
    assert main([*command[:-2], "--add"]) == 2 and "encodings/" in capsys.readouterr().err

    plugin.write_text(METHOD.replace("log1p", "sqrt"))
    assert main(command) == 2 and "--retrain-changed" in capsys.readouterr().err
    run_sweep(tmp_path / "next.json", tmp_path / "out", plugins=[plugin], changed_code="keep")
    assert main(command) == 2 and not trained
    assert main([*command, "--retrain-changed"]) == 0 and trained


@pytest.mark.slow
def test_a_method_runs_the_tasks_that_it_can(home, tmp_path):
    card = bench("bipe", tmp_path, **options(home))
    assert list(card.refusals) == ["copying"] and "separator" in card.refusals["copying"]
    assert list(card.standings.index) == ["segment_reverse"]
    assert card.cost["parameters"] > 1 and min(card.cost.values()) > 0


def test_text_is_scored_against_the_bigram_model_on_the_same_bytes(tmp_path):
    (tmp_path / "corpus.txt").write_text(prose(8000))
    config = SMALL | {"task": f"text(path={str(tmp_path / 'corpus.txt')!r})", "sweep": {}}
    config |= {"eval": {"lengths": [4, 8], "tokens": 64}, "train.steps": 3}
    stages = Stages(Workdir.open(tmp_path / "out", may_be_new=True), {}, 1, False, None)
    found = stages.curves(Suite.read(config), {"none": {"text": [1e-3]}}, [0], "")
    swept = report(tmp_path / "out").curves.query("axis == 'length'")
    swept = swept.sort_values(["split", "x"], ascending=[False, True]).set_index("metric").value
    assert found.value.tolist() == swept["bits_per_byte"].tolist()
    assert found.chance.tolist() == swept["bigram_bits_per_byte"].tolist()
    assert found.chance.nunique() > 1


def test_a_guess_in_recall_is_any_of_the_values():
    assert floor_of(parse_task("mqar(pairs=4, vocab=32)")) == 1 / 4


def test_a_method_that_breaks_a_law_is_not_trained(home, tmp_path, capsys):
    leaky = METHOD.replace("jnp.log1p(", "k.mean() + jnp.log1p(k.sum() ** 2 + ")
    (tmp_path / "leaky.py").write_text(leaky)
    more = [f"--workdir={tmp_path}/out", f"--plugin={tmp_path}/leaky.py"]
    assert main(["bench", "log_bias", *more, *flags(home)]) == 1
    assert "future" in capsys.readouterr().err and not (tmp_path / "out").exists()
    space = ["search", "--slot=log_bias,alibi", f"--config={home}/small.json", "--rungs=1"]
    assert main([*space, *more]) == 2 and "future" in capsys.readouterr().err


def test_a_row_goes_stale_with_the_suite_the_method_or_a_task(home, monkeypatch):
    suite, [row] = Suite.read(SMALL), read_rows(home / "rows/small").values()
    assert not row.staleness(suite)
    for change in ({"eval.examples": 8}, {"model.width": 32}, {"sweep.seed": [0, 1, 2, 4]}):
        assert row.staleness(Suite.read(SMALL, change)) == "the suite has changed"
    assert "cannot be built" in dataclasses.replace(row, spec="gone").staleness(suite)

    monkeypatch.setattr("pe_research.bench.behaviour.remembered", lambda _, compute: compute())
    method = type(suite.run("alibi", "copying").recipe().encoding.parts[0])
    with monkeypatch.context() as patch:
        patch.setattr(method, "bias", lambda *given, old=method.bias: 2 * old(*given))
        found = behaviour(suite, "alibi", ["copying"])
    assert moved(row.behaviour, found) == "the model of its method has changed"
    found["method"], found["copying"]["data"]["fingerprint"] = row.behaviour["method"], "other"
    assert moved(row.behaviour, found) == "the data of copying has changed"


def test_the_order_of_keys_does_not_change_a_suite():
    sweep = SMALL["sweep"] | {"seed": [0, 1, 2, 3]}
    first, second = (dict(order(sweep.items())) for order in (list, reversed))
    digests = [Suite.read(SMALL | {"sweep": each}).digest for each in (first, second)]
    assert digests[0] == digests[1] != Suite.read(SMALL, {"sweep.seed": [3, 2, 1, 0]}).digest


def test_a_row_may_change_its_line_ends_but_not_its_scores(tmp_path):
    for path in folder_of(Suite.read("bench_v1")).glob("rope.*"):
        shutil.copy(path, tmp_path)
    whole, table = read_rows(tmp_path)["rope"].curves, tmp_path / "rope.csv"
    lines = table.read_text().splitlines()
    table.write_text("\r\n".join(lines), "utf-8-sig")
    assert read_rows(tmp_path)["rope"].curves.equals(whole)
    for edited in (lines[:-1], [line.replace(",", ";") for line in lines]):
        table.write_text("\n".join(edited))
        with pytest.raises(UsageError, match=r"rope\.csv is not as it was recorded"):
            read_rows(tmp_path)


def test_a_card_leaves_out_a_stale_row_and_its_own(home, tmp_path):
    folder = shutil.copytree(home / "rows/small", tmp_path / "small")
    row = read_rows(folder)["alibi"]
    dataclasses.replace(row, spec="alibi(half_step=True)").write(folder)
    card = bench("alibi", home / "alibi", **options(home) | {"leaderboard": tmp_path})
    assert list(card.stale) == ["alibi(half_step=True)"] and not card.baselines
    other = SMALL | {"model": SMALL["model"] | {"width": 32}}
    (tmp_path / "small.json").write_text(json.dumps(other))
    with pytest.raises(UsageError, match="of other settings"):
        bench(
            "alibi", home / "alibi", suite=tmp_path / "small.json", leaderboard=tmp_path, add=True
        )
    (folder / "alibi.csv").unlink()
    with pytest.raises(UsageError, match=r"alibi\.json is not a row"):
        read_rows(folder)


@pytest.mark.parametrize(
    ("spec", "changes", "message"),
    [
        ("rope(base={10, 100})", {}, "one method"),
        ("ropes", {}, "Did you mean"),
        ("coupled", {}, "can run no task"),
        ("rope", {"sweep": SMALL["sweep"] | {"seed": [0, 1, 2]}}, "at least 2 more"),
        ("rope", {"sweep": SMALL["sweep"] | {"model.dropout": [0, 0.1]}}, "nothing else"),
        ("rope", {"sweep": SMALL["sweep"] | {"train.clip_norm": [0, 1]}}, "nothing else"),
        ("rope", {"sweep": TIED_TO_THE_RATE}, "nothing else"),
        ("sliding_window(window=99)", {}, "no effect"),
        ("rope", {"eval": {"lengths": [4]}}, "only longer ones"),
        ("rope", {"eval": {"lengths": [2, 4, 8]}}, "only longer ones"),
        ("rope", {"eval": {"lengths": [4, 8], "splits": ["test"]}}, "validation"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, spec, changes, message):
    with pytest.raises(UsageError, match=message):
        bench(spec, tmp_path / "out", suite=SMALL | changes)
    assert not (tmp_path / "out").exists()


def test_names_of_files_are_plain_and_distinct():
    specs = ["rope+ssmax", "rope(layers=(0,))+ssmax", "rope(base=5.0)+ssmax", "t5(x='../a)+b')"]
    names = list(map(file_name, specs))
    assert names[0] == "rope+ssmax" and len(set(names)) == 4
    assert all(name.replace("+", "").replace("-", "").isalnum() for name in names)


@pytest.mark.parametrize("tier", ["standard", "other_seeds", "wider", "search", "large"])
def test_a_tier_is_a_suite(tier):
    suite = Suite.read(f"bench_v1:{tier}")
    assert list(suite.abilities) == ["copying", "recall", "state tracking", "counting", "text"]
    for abilities in (["copying", "recall"], ["counting"]):
        plan = {"none": dict.fromkeys(abilities, (1e-3,))}
        assert len(expand(suite.config(plan, [0])).runs) == len(abilities)


def test_a_search_never_meets_the_unseen_tiers_tasks_or_seeds():
    search, unseen = Suite.read("bench_v1:search"), Suite.read("bench_v1:unseen")
    searched, held_out = (
        {terms(task)[0][0] for task in suite.abilities.values()} for suite in (search, unseen)
    )
    assert len(held_out) == 4 and not searched & held_out
    assert not set(search.seeds) & set(unseen.seeds)
    assert unseen.rates == Suite.read("bench_v1").rates


SHIPPED = [
    (folder.name.replace(".", ":"), spec)
    for folder in shipped_folder("leaderboard").glob("*/")
    for spec in read_rows(folder)
]


@pytest.mark.parametrize("name", sorted({name for name, _ in SHIPPED}))
def test_shipped_rows_are_of_the_present_suite(name):
    suite = Suite.read(name)
    digests = {row.suite for row in read_rows(folder_of(suite)).values()}
    assert digests == {suite.digest}, "a suite never changes: make a new version"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "spec"), SHIPPED)
def test_a_shipped_row_is_of_the_present_code(name, spec):
    suite = Suite.read(name)
    row = read_rows(folder_of(suite))[spec]
    generated = [a for a in suite.abilities if a != "text" and a not in row.refusals]
    assert not moved(row.behaviour, behaviour(suite, spec, generated)), "run `make row`"
    own = row.curves[row.curves.ability.isin(generated)].drop_duplicates("run_id")
    for each in own.itertuples():
        run = suite.run(spec, each.ability)
        settings = run.settings | {"seed": each.seed, "train.learning_rate": each.learning_rate}
        assert dataclasses.replace(run, settings=settings).id == each.run_id
    assert len(own) == len(generated) * (2 * len(suite.rates) + len(suite.seeds) - 2)
