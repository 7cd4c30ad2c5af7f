"""Schedules against their published formulas, and optimizers against optax called directly."""

import functools
import math

import jax
import numpy as np
import optax
import pytest
from tiny import TINY, members_of, recipe_of

from pe_research.core import make_key
from pe_research.errors import UsageError
from pe_research.identity import probe, subjects
from pe_research.sweep.expansion import expand
from pe_research.training.devices import DeviceBudget
from pe_research.training.optimizer import optimizer, schedule
from pe_research.training.population import Population
from pe_research.training.settings import EvalSettings, TrainSettings
from pe_research.training.step_options import StepOptions
from pe_research.training.update_rules import RULES
from pe_research.workdir.checkpoints import by_name

RATE, DECAY = 0.01, 0.3


def nanogpt(step):
    """Its `get_lr` for the CPU recipe, as a share of 1e-3."""
    if step < 100:
        return (step + 1) / 101
    return 0.1 + 0.9 * (1 + math.cos(math.pi * (step - 100) / 1900)) / 2


def test_nanogpts_schedule():
    shape = {"schedule": "cosine", "min_lr_ratio": 0.1, "warmup_start_ratio": 1 / 101}
    share = schedule(TrainSettings(steps=2000, warmup_steps=100, **shape))
    np.testing.assert_allclose(share(np.arange(2000)), list(map(nanogpt, range(2000))), rtol=1e-5)


# From the transformers library's get_*_schedule functions, for 10 steps.
@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        (
            {"schedule": "linear", "warmup_steps": 2, "min_lr_ratio": 0.2},
            [0, 0.5, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3],
        ),
        (
            {"schedule": "cosine", "warmup_steps": 4, "min_lr_ratio": 0.1},
            [0, 0.25, 0.5, 0.75, 1, 0.939711, 0.775, 0.55, 0.325, 0.160289],
        ),
        (
            {"schedule": "cosine", "warmup_steps": 2, "decay_steps": 4},
            [0, 0.5, 1, 1, 1, 1, 1, 0.853553, 0.5, 0.146447],
        ),
        (
            {"schedule": "linear", "decay_steps": 4, "min_lr_ratio": 0.2},
            [1, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4],
        ),
    ],
)
def test_floors_and_stable_phases(settings, shares):
    share = schedule(TrainSettings(steps=10, **settings))
    np.testing.assert_allclose(share(np.arange(10)), shares, atol=1e-6)


def matrices(weights):
    return jax.tree.map(lambda a: a.ndim > 1, weights)


def plus_decay(direct):
    """For an optimizer to which optax gives no decoupled decay."""
    return optax.chain(direct, optax.add_decayed_weights(-RATE * DECAY, matrices))


DECAYED = {"weight_decay": DECAY, "mask": matrices}
DIRECT = {
    "adam(eps=0.1)": optax.adam(RATE, 0.8, 0.9, 0.1),
    "adamw": optax.adamw(RATE, 0.8, 0.9, **DECAYED),
    "nadam": optax.nadam(RATE, 0.8, 0.9),
    "nadamw(eps=0.1)": optax.nadamw(RATE, 0.8, 0.9, 0.1, **DECAYED),
    "radam": plus_decay(optax.radam(RATE, 0.8, 0.9)),
    "lamb": optax.lamb(RATE, 0.8, 0.9, **DECAYED),
    "sgd": plus_decay(optax.sgd(RATE)),
    "sgd(momentum=0.7, nesterov=True)": plus_decay(optax.sgd(RATE, 0.7, True)),
    "lion": optax.lion(RATE, **DECAYED),
    "lion(b1=0.3, b2=0.6)": optax.lion(RATE, 0.3, 0.6, **DECAYED),
    "adagrad": plus_decay(optax.adagrad(RATE)),
    "rmsprop": plus_decay(optax.rmsprop(RATE)),
    "rmsprop(decay=0.5, eps=0.1, eps_in_sqrt=False)": plus_decay(
        optax.rmsprop(RATE, 0.5, 0.1, eps_in_sqrt=False)
    ),
    "adafactor": plus_decay(optax.adafactor(RATE)),
    "adafactor(decay_rate=0.5, multiply_by_parameter_scale=False)": plus_decay(
        optax.adafactor(RATE, decay_rate=0.5, multiply_by_parameter_scale=False)
    ),
}


def ours(text):
    betas = {"train__beta1": 0.8, "train__beta2": 0.9}
    betas = betas if RULES[text.partition("(")[0]].uses_betas else {}
    recipe = recipe_of(encoding="learned", train__optimizer=text, **betas)
    member = jax.tree.map(lambda a: a[0], members_of([0], RATE, DECAY, clip=0))
    return optimizer(recipe, member)


def moved(transformation, shapes):
    """What eight random gradients do to random weights. RAdam changes its rule at the sixth."""
    random = np.random.default_rng(0)
    start, grads = (
        jax.tree.map(lambda a, n=n: random.standard_normal((*n, *a.shape), np.float32), shapes)
        for n in [(), (8,)]
    )

    def step(carry, grad):
        updates, state = transformation.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (end, _), _ = jax.lax.scan(step, (start, transformation.init(start)), grads)
    return by_name(jax.tree.map(np.subtract, end, start))


@pytest.mark.parametrize("text", DIRECT)
def test_an_optimizer_moves_weights_as_optaxs_does(text):
    shapes = {"kernel": np.zeros((128, 130)), "bias": np.zeros(3)}
    found, expected = moved(ours(text), shapes), moved(DIRECT[text], shapes)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-6), found, expected)


def test_every_optimizer_is_compared():
    assert {text.partition("(")[0] for text in DIRECT} | {"muon"} == RULES.keys()


@pytest.mark.parametrize("options", [{}, {"beta": 0.5, "nesterov": False, "ns_steps": 3}])
def test_muon_takes_the_blocks_matrices_and_adamw_the_rest(options):
    shapes = jax.eval_shape(recipe_of(encoding="learned").model.init, make_key(0))
    written = ", ".join(f"{name}={value}" for name, value in options.items())
    found = moved(ours(f"muon({written})"), shapes)
    muon = optax.contrib.muon(RATE, weight_decay=DECAY, consistent_rms=0.2, **options)
    by_muon, by_adamw = moved(muon, shapes), moved(DIRECT["adamw"], shapes)
    layers = ("query", "key", "value", "out", "mlp_in", "mlp_out")
    hidden = {f"block0:{layer}:kernel" for layer in layers}
    assert {"embedding", "head:kernel", "encoding:shared:learned.table", *hidden} < found.keys()
    for name, change in found.items():
        expected = by_muon if name in hidden else by_adamw
        np.testing.assert_allclose(change, expected[name], atol=2e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "lamb"])
def test_in_a_population_a_first_step_is_in_proportion_to_each_rate(name):
    recipe = recipe_of(encoding="rope", train__optimizer=name, train__only=["mlp"])
    population = Population(
        recipe, members_of([0, 0], [0.01, 0.03], DECAY), (6,), DeviceBudget(1e9)
    )
    before = population.initial_state()
    after, _ = population.train(before, 0, 1)
    changes = by_name(jax.tree.map(np.subtract, after.weights, before.weights))
    for weight, (slow, fast) in changes.items():
        assert slow.any() == ("mlp" in weight)
        np.testing.assert_allclose(fast, 3 * slow, atol=1e-6)


def test_an_optimizers_spelling_changes_no_id():
    def run_id(text):
        return expand(TINY, {"train.optimizer": text}).runs[0].id

    assert run_id(" adam(eps=1e-8) ") == expand(TINY).runs[0].id != run_id("adam(eps=1e-6)")
    assert run_id("lion(b2=.5, b1=.4)") == run_id("lion(b1=0.4,b2=0.5)")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_lr_ratio": 0.1}, "no effect on a constant rate"),
        ({"decay_steps": 5}, "no effect on a constant rate"),
        ({"warmup_start_ratio": 0.1}, "Set train.warmup_steps"),
        ({"schedule": "linear", "warmup_steps": 1, "decay_steps": 10_000}, "add up to more"),
        ({"optimizer": "moun"}, "muon"),
        ({"optimizer": "sgd(momentum=1)"}, "below 1"),
        ({"optimizer": "sgd(nesterov=True)"}, "Add momentum"),
        ({"optimizer": "sgd(eps=1e-8)"}, "sgd option"),
        ({"optimizer": "sgd(momentum=1/2)"}, "Cannot read the optimizer"),
        ({"optimizer": "sgd+adam"}, "one optimizer"),
        ({"optimizer": "lion", "beta2": 0.95}, r"lion\(b1=0.9, b2=0.99\)"),
        ({"optimizer": "nadam", "weight_decay": 0.1}, "'nadamw'"),
        ({"optimizer": "muon", "only": ["head"]}, "train.only leaves out"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UsageError, match=message):
        TrainSettings(**settings)


def probed(recipe):
    return probe.Prober(recipe, subjects.tests_for(recipe, EvalSettings(lengths=(6,)))).measure(
        "update"
    )


@pytest.mark.slow
def test_the_probe_ignores_rounding_and_sees_a_late_decay(monkeypatch):
    """A key's bias has no gradient but rounding, which Adafactor's first step would magnify."""
    decay = {"train__schedule": "linear", "train__decay_steps": 4, "train__optimizer": "adafactor"}
    recipe = recipe_of(encoding="learned", model__block="gpt2", **decay)
    before = probed(recipe)
    monkeypatch.setattr(StepOptions, "micro_batch", lambda *_: 2)
    assert probe.agree("update", before, probed(recipe))
    monkeypatch.setattr(optax, "linear_schedule", lambda *_: optax.constant_schedule(1.0))
    assert not probe.agree("update", before, probed(recipe))
