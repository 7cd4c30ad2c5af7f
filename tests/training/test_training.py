"""A population gives each member the result that it would get alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import plain_solvers
import pytest
from tiny import members_of, recipe_of

from pe_research.core import Encoding, make_key
from pe_research.encodings.sequence.rope import Rope
from pe_research.training import buckets, evaluation
from pe_research.training.data import length_at
from pe_research.training.devices import DeviceBudget, Placement
from pe_research.training.evaluation import Evaluator
from pe_research.training.modalities.sequences import SequenceSampler
from pe_research.training.optimizer import optimizer, schedule
from pe_research.training.population import Population
from pe_research.training.settings import EvalSettings, TrainSettings
from pe_research.training.step_options import StepOptions

STEPS, AMPLE = 20, 1e9
# The stated tolerance between population sizes, buckets and device counts, after 20 steps.
ROUNDING = 1e-5
RECIPE = recipe_of()
MEMBERS = members_of([3, 4, 3, 5], [1e-3, 1e-3, 3e-3, 1e30])


def trained(recipe, members, edges=(6,), memory=AMPLE, cores=0):
    population = Population(recipe, members, edges, DeviceBudget(memory, cores=cores))
    return population, *population.train(population.initial_state(), 0, STEPS)


@pytest.fixture(scope="module")
def together():
    return trained(RECIPE, MEMBERS)


def pick(tree, members):
    return jax.tree.map(lambda a: a[members], tree)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=ROUNDING), actual, expected)


def test_a_member_matches_the_same_run_alone_in_other_buckets(together):
    _, state, metrics = together
    _, alone, alone_metrics = trained(RECIPE, members_of([3], 3e-3), edges=(2, 6))
    assert_close(alone.weights, pick(state.weights, [2]))
    assert_close(alone_metrics.loss, metrics.loss[[2]])
    for other in (0, 1):
        assert abs(alone.weights["embedding"] - state.weights["embedding"][other]).max() > 1e-3


def test_members_on_threads_and_in_micro_batches_match_those_mapped_together(together, monkeypatch):
    monkeypatch.setattr(StepOptions, "micro_batch", lambda *_: 2)
    population, apart, metrics = trained(RECIPE, MEMBERS, cores=2)
    assert population.placement.size == 1 and apart.diverged_at.tolist() == [0, 0, 0, 1]
    assert_close(apart.weights, together[1].weights)
    assert_close(pick(metrics, [0, 1, 2]), pick(together[2], [0, 1, 2]))
    weights = pick(apart.weights, [0, 1])
    assert_close(scores_of(weights, [5], cores=2), scores_of(weights, [5]))


def test_a_cpu_that_ran_out_of_memory_holds_fewer_members_at_a_time():
    placement = Placement.of(5, 8, DeviceBudget(AMPLE, members=2, cores=1))
    assert [reals for reals, _ in placement.passes(np.arange(5))] == [[1, 1], [1, 1], [1]]
    assert placement.collect(lambda parts: parts, np.arange(5)).tolist() == [0, 1, 2, 3, 4]


def test_the_state_is_donated(together):
    population = together[0]
    _, [(state, members)] = next(population.placement.passes((together[1], MEMBERS)))
    chunk = RECIPE.training_feed(population.placement).make(members.seed, 0, 1)
    population.program().compiled(state, members, chunk, np.zeros(2, np.int32))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))


def test_little_memory_means_several_passes_with_the_same_results(together):
    population, state, _ = together
    memory = 0.6 * population.program().bytes_needed
    cramped, in_passes, _ = trained(RECIPE, pick(MEMBERS, [0, 1, 2]), memory=memory)
    assert (population.placement.size, cramped.placement.size) == (4, 2)
    assert_close(in_passes.weights, pick(state.weights, [0, 1, 2]))


def test_where_training_pauses_changes_no_bit(together):
    population, state, metrics = together
    paused, early = population.train(population.initial_state(), 0, 7)
    paused, late = population.train(paused, 7, STEPS)
    jax.tree.map(np.testing.assert_array_equal, paused, state)
    np.testing.assert_array_equal(np.hstack([early.loss, late.loss]), metrics.loss)


def test_a_diverged_member_is_marked_and_frozen(together):
    _, state, _ = together
    assert state.diverged_at.tolist() == [0, 0, 0, 1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_runs_of_one_seed_see_the_same_data(together):
    first_losses = together[2].loss[:, 0]
    assert first_losses[0] == first_losses[2] != first_losses[1]


@dataclasses.dataclass(frozen=True)
class OtherHooks(Encoding):
    """Uses the hooks that no shipped method does, to make attention give a constant."""

    name = "other_hooks"

    def init(self, key, dims):
        return {"pulled": jnp.zeros(()), "capped": jnp.zeros(())}

    def weights(self, params, logits, ctx):
        return jnp.zeros_like(logits)

    def output(self, params, out, q, v, ctx):
        return out + 1

    def loss(self, params, ctx):
        return -params["pulled"] - params["capped"]

    def constrain(self, params):
        return params | {"capped": jnp.minimum(params["capped"], 0.005)}


def test_training_calls_the_weights_output_loss_and_constrain_hooks():
    recipe = dataclasses.replace(RECIPE, encoding=Rope() + OtherHooks())
    population, state, _ = trained(recipe, members_of([0], clip=0))
    shared = state.weights["encoding"]["shared"]
    assert shared["other_hooks.pulled"] == pytest.approx(STEPS * 1e-3, rel=1e-3)
    assert shared["other_hooks.capped"] == pytest.approx(0.005)
    start = population.initial_state().weights["block0"]
    moved = {
        n: (state.weights["block0"][n]["kernel"] != start[n]["kernel"]).any()
        for n in ("value", "out")
    }
    assert moved == {"value": False, "out": True}


def test_adamw_decays_matrices_but_not_vectors_or_exempt_parameters():
    recipe = recipe_of(encoding="peg+learned", model__layers=2, train__optimizer="adamw")
    weights = jax.tree.map(jnp.ones_like, jax.eval_shape(recipe.model.init, make_key(0)))
    adamw = optimizer(recipe, pick(members_of([0], 0.1, decay=0.5), 0))
    updates, _ = jax.jit(adamw.update)(
        jax.tree.map(jnp.zeros_like, weights), adamw.init(weights), weights
    )
    shared = updates["encoding"]["shared"]
    for decayed in (updates["head"]["kernel"], shared["learned.table"]):
        np.testing.assert_allclose(decayed, -0.05, rtol=1e-6)
    assert not updates["head"]["bias"].any() and not shared["peg.kernel"].any()


@pytest.mark.parametrize(("clip", "norm"), [(2.0, 2.0), (10.0, 5.0), (0.0, 5.0)])
def test_gradients_are_clipped_unless_the_norm_is_zero(clip, norm):
    adam = optimizer(RECIPE, pick(members_of([0], clip=clip), 0))
    grads = jnp.array([3.0, 4.0])
    _, (_, (moments, _)) = adam.update(grads, adam.init(grads), grads)
    assert np.linalg.norm(moments.mu) / 0.1 == pytest.approx(norm)


@pytest.mark.parametrize(
    ("name", "shares"),
    [("constant", [0.5, 1, 1, 1]), ("linear", [0.5, 1, 0.75, 0]), ("cosine", [0.5, 1, 0.8536, 0])],
)
def test_schedules(name, shares):
    share = schedule(TrainSettings(steps=110, warmup_steps=10, schedule=name))
    assert [float(share(step)) for step in (5, 10, 35, 110)] == pytest.approx(shares, abs=1e-4)


def lengths_of(**settings):
    train = TrainSettings(steps=8000, max_length=6, **settings)
    return np.array(jax.jit(jax.vmap(lambda step: length_at(train, step)))(jnp.arange(8000)))


def test_curricula():
    uniform = lengths_of(min_length=3)
    assert np.bincount(uniform) / 8000 == pytest.approx([0, 0, 0, *[0.25] * 4], abs=0.02)
    assert (lengths_of(min_length=3, length_seed=1) != uniform).mean() > 0.7
    assert set(lengths_of(curriculum="fixed")) == {6}
    stages = lengths_of(min_length=3, curriculum="increasing").reshape(8, 1000)
    assert stages.max(1).tolist() == [3, 4, 5, 6, 6, 6, 6, 6] and set(stages.min(1)) == {3}


@pytest.mark.parametrize(("kind", "separator"), [("encoder", []), ("decoder", [3])])
def test_an_example_is_prompt_answer_and_padding(kind, separator):
    source = SequenceSampler.of(recipe_of(task="binary_addition", model__kind=kind), 12, 8)
    batch = jax.jit(source.batch)(make_key(0), 7)
    for tokens, scored in zip(batch.tokens.tolist(), batch.scored.tolist(), strict=True):
        answer = plain_solvers.binary_addition(tokens[:7])
        assert tokens == tokens[:7] + separator + answer + [3] * 10
        start = 7 + len(separator)
        assert np.flatnonzero(scored).tolist() == list(range(start, start + answer.index(2) + 1))
    assert (batch.answer_start, batch.length) == (start, start + 8)


def test_long_runs_get_more_buckets_and_the_last_holds_the_longest():
    short, long = (
        buckets.training_buckets(recipe_of(train__steps=n, train__max_length=40), 30)
        for n in (20, 10**6)
    )
    assert (short, long) == ((40,), tuple(range(2, 41, 2)))
    hour = recipe_of(train__steps=10**5, train__max_length=40)
    assert 1 < len(buckets.training_buckets(hour, 3000, accelerators=1)) < 20
    groups = buckets.evaluation_buckets(RECIPE, range(1, 501), passes=1000)
    assert 1 < len(groups) < 50 and [n for group in groups for n in group] == list(range(1, 501))
    left = [n for group in groups[:-1] for n in group]
    assert buckets.evaluation_buckets(RECIPE, left, passes=1000) == groups[:-1]


def scores_of(weights, lengths, recipe=RECIPE, cores=0, **settings):
    evaluator = Evaluator(
        recipe,
        EvalSettings(**{"examples": 24, "batch_size": 16} | settings),
        DeviceBudget(AMPLE, cores=cores),
    )
    return {(score.split, score.size): score.metrics for score in evaluator.score(weights, lengths)}


def test_a_score_depends_on_the_protocol_and_not_on_bucket_blocks_or_company(together, monkeypatch):
    weights = pick(together[1].weights, [0, 1])
    scores = scores_of(weights, [5])
    monkeypatch.setattr(evaluation, "_LOGITS_PER_BLOCK", 1)
    assert_close(scores_of(pick(weights, [1]), [5, 11])["test", 5], pick(scores["test", 5], [1]))
    loss = scores["test", 5]["loss"]
    assert (scores["validation", 5]["loss"] != loss).all()
    for change in [{"seed": 1}, {"dropout": True}, {"random_positions": False}]:
        assert (abs(scores_of(weights, [5], **change)["test", 5]["loss"] - loss) > 1e-4).all(), (
            change
        )


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_scores_of_a_model_that_always_answers_zero(kind):
    recipe = recipe_of(task="stack_manipulation", model__kind=kind)
    weights = jax.tree.map(
        lambda a: np.zeros((1, *a.shape), a.dtype), jax.eval_shape(recipe.model.init, make_key(0))
    )
    weights["head"]["bias"][0] = np.log([0.5, 0.25, 0.25])
    metrics = scores_of(weights, [5, 8], recipe)["test", 5]

    batch = SequenceSampler.of(recipe, 5, 24).batch(make_key(0, "evaluation", 1, 5), 5)
    answers = [plain_solvers.stack_manipulation(prompt) for prompt in batch.tokens[:, :5].tolist()]
    scored = np.concatenate([answer[: answer.index(2) + 1] for answer in answers])
    assert metrics["accuracy"] == pytest.approx((scored == 0).mean())
    assert metrics["exact_match"] == 0
    assert metrics["loss"] == pytest.approx(np.log(np.where(np.array(answers), 4, 2)).mean())


@pytest.mark.parametrize("spec", ["randomized+transformer_xl", "path"])
def test_the_study_model_is_scored_on_1500_tokens_in_under_2_gb(spec):
    model = {"model__layers": 2, "model__width": 64, "model__heads": 8}
    kind = "decoder" if spec == "path" else "encoder"
    recipe = recipe_of(task="duplicate_string", encoding=spec, model__kind=kind, **model)
    place = np.zeros(4, np.int32)
    batch = jax.eval_shape(SequenceSampler.of(recipe, 500, 64).batch, make_key(0), 500)
    weights = jax.eval_shape(recipe.model.init, make_key(0))
    score = jax.jit(evaluation.score_batch, static_argnums=(0, 1, 2, 3))
    program = score.lower(
        recipe, EvalSettings(), 500, StepOptions(), weights, batch, place
    ).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e9
