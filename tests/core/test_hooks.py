"""The table of hooks says what the models do."""

import dataclasses
import inspect
import typing

import jax
import numpy as np
import pytest

from pe_research.checking import subject_for
from pe_research.core import Context, Dims, Encoding, Setup, UsageError, compose, make_key
from pe_research.core.hooks import HOOKS, ModelKind
from pe_research.training.step import batch_loss

DIMS = Dims(width=16, heads=2, layers=2)
IN_PASSES = [name for name, hook in HOOKS.items() if hook.composition != "separate"]


def spy(hooks, calls, **attributes):
    """A method that leaves each of `hooks` at its default, and notes the layers that call it."""

    def noting(name):
        def hook(self, *arguments):
            calls.setdefault(name, set()).add(arguments[-1].layer)
            return getattr(Encoding, name)(self, *arguments)

        return hook

    members = {"name": "spy", **{name: noting(name) for name in hooks}, **attributes}
    return dataclasses.dataclass(frozen=True)(type("Spy", (Encoding,), members))()


def test_the_table_lists_every_hook_in_order_and_each_is_documented():
    methods = [name for name, member in vars(Encoding).items() if inspect.isfunction(member)]
    assert methods[methods.index("attach") + 1 : methods.index("overrides")] == list(HOOKS)
    assert all(getattr(Encoding, name).__doc__ for name in HOOKS)


@pytest.mark.parametrize("kind", typing.get_args(ModelKind))
def test_a_model_calls_the_hooks_that_the_table_says(kind):
    calls, subject = {}, subject_for(compose(), kind)
    recipe = dataclasses.replace(subject.recipe, encoding=compose(spy(IN_PASSES, calls)))

    def loss(key):
        return batch_loss(recipe, subject.padded_size, recipe.model.init(key), batch, key, 0)

    batch = subject.batch
    jax.eval_shape(loss, make_key(0))
    assert calls.keys() == {name for name in IN_PASSES if kind in HOOKS[name].models}
    assert all(HOOKS[name].in_layers == (None not in layers) for name, layers in calls.items())


@pytest.mark.parametrize(
    ("hook", "space", "setup"),
    [
        ("activation", "sequences", {}),
        ("objective", "sequences", {}),
        ("activation", "grids", {"grid": (2, 3)}),
        ("bias", "fields", {"is_field": True}),
    ],
)
def test_a_hook_that_the_model_never_calls_is_refused(hook, space, setup):
    encoding = compose(spy(["embed", hook], {}, works_on=(space,)))
    with pytest.raises(UsageError, match=f"spy defines `{hook}`, which .* never calls"):
        encoding.check(Setup(dims=DIMS, span=4, **setup))


def test_a_method_for_fields_and_transformers_may_have_hooks_for_each():
    both = {"works_on": ("sequences", "fields")}
    for is_field in (False, True):
        setup = Setup(dims=DIMS, span=4, is_field=is_field)
        compose(spy(["bias", "activation"], {}, **both)).check(setup)
        with pytest.raises(UsageError, match="never calls"):  # It would train as `none`.
            compose(spy(["init", "bias" if is_field else "activation"], {}, **both)).check(setup)
    with pytest.raises(UsageError, match="defines `objective`"):
        compose(spy(["bias", "objective"], {}, **both)).check(Setup(dims=DIMS, span=4))


def test_chained_hooks_run_in_the_order_written_and_summed_ones_add_up():
    def part(name, number):
        return spy(
            [], {}, name=name, embed=lambda _, p, x, ctx: 10 * x + number, loss=lambda *_: number
        )

    encoding, ctx = part("second", 2) + part("first", 1), Context.at([0], DIMS)
    assert encoding.embed({}, np.zeros(()), ctx) == 21 and encoding.loss({}, ctx) == 3
