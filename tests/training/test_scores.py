"""What a score counts: no output that is not finite, and every token once."""

import dataclasses

import jax
import jax.numpy as jnp
import noise_text
import numpy as np
import pytest
from inspected import model_of
from tiny import VIT, recipe_of

from pe_research.core import Encoding, make_key
from pe_research.core.composition import compose
from pe_research.errors import UsageError
from pe_research.sweep.expansion import expand
from pe_research.tasks import Problem, Task
from pe_research.training.devices import DeviceBudget
from pe_research.training.evaluation import Evaluator, _unharmed_by_padding
from pe_research.training.recipe import Score
from pe_research.training.settings import EvalSettings


@dataclasses.dataclass(frozen=True)
class NanFromSeven(Encoding):
    name = "nan_from_seven"

    def embed(self, params, x, ctx):
        return jnp.where(ctx.queries.index[:, None] < 7, x, jnp.nan)


@dataclasses.dataclass(frozen=True)
class Zeros(Task):
    """One 0 if the prompt starts with 0, and otherwise `most` tokens of `other`."""

    name = "zeros"
    input_vocab = output_vocab = 2

    most: int = 1
    other: int = 0

    def answer_length(self, n):
        return n * 0 + self.most

    def problem(self, key, n, capacity):
        prompt = jax.random.randint(key, (capacity,), 0, 2)
        real = (jnp.arange(self.most) == 0) | (prompt[0] == 1)
        return Problem(prompt, real * prompt[0] * self.other, real, real, jnp.zeros_like(real))


def scores(recipe, sizes, biases, **settings):
    """Of a member for each bias of the head. All other parameters are 0."""
    shapes = jax.eval_shape(recipe.model.init, make_key(0))
    weights = jax.tree.map(lambda a: np.zeros((len(biases), *a.shape), a.dtype), shapes)
    weights["head"]["bias"][:] = biases
    settings = EvalSettings(**{"examples": 16, "splits": ("test",)} | settings)
    return Evaluator(recipe, settings, DeviceBudget(1e9, cores=1)).score(weights, sizes)


@pytest.mark.parametrize("kind", ["encoder", pytest.param("decoder", marks=pytest.mark.slow)])
def test_nan_is_wrong_where_it_arises_and_not_at_lengths_that_are_padded_that_far(kind):
    recipe = recipe_of(model__kind=kind)
    recipe = dataclasses.replace(recipe, task=Zeros(), encoding=compose(NanFromSeven()))
    found = scores(recipe, [2, 5, 9], [[1, 0]])
    assert [score.counts["non_finite"].item() for score in found] == [0, 0, 16]
    for metric in ("accuracy", "exact_match"):
        assert [score.metrics[metric].item() for score in found] == [1, 1, 0]
    losses = [score.metrics["loss"].item() for score in found]
    np.testing.assert_allclose(losses, [np.log1p(1 / np.e)] * 2 + [np.nan], 1e-6)


def test_padding_is_found_out_though_the_shortest_length_has_some_nan_of_its_own():
    def score(sizes):
        own = {2: 1, 5: 0, 9: 16}
        counts = {size: 16 if 9 in sizes else own[size] for size in sizes}
        return [Score("test", n, {}, counts={"non_finite": np.array([counts[n]])}) for n in sizes]

    found = _unharmed_by_padding(score, [2, 5, 9])
    assert [each.counts["non_finite"].item() for each in found] == [1, 0, 16]


def test_no_modality_takes_nan_or_infinity_for_an_answer():
    biases = np.array([[0], [np.nan], [np.inf]])
    (image,) = scores(expand(VIT).runs[0].recipe(), [8], biases)
    assert image.counts["non_finite"].tolist() == [0, 16, 16]
    assert (image.metrics["accuracy"] > 0).tolist() == [True, False, False]

    class FromZero(noise_text.Noise):
        def tokens(self, stream):
            return np.zeros(200, int)

    text, *by_position = scores(noise_text.recipe_of(task=FromZero()), [4], biases, tokens=12)
    assert text.counts["non_finite"].tolist() == [0, 12, 12]
    assert text.metrics["accuracy"].tolist() == [1, 0, 0]
    assert np.isnan(text.metrics["bits_per_byte"]).tolist() == [False, True, True]
    assert [score.counts["non_finite"][1] for score in by_position] == [3] * 4

    config = {"task": "chirp", "encoding": "none", "model": {"kind": "field", "layers": 1}}
    (field,) = scores(expand(config).runs[0].recipe(), [28], biases)
    assert field.counts["non_finite"].tolist() == [0, 16, 16]
    assert field.metrics["psnr"][0] > 7.9 and not field.metrics["psnr"][1:].any()


def test_sampling_refuses_logits_that_are_not_finite():
    with pytest.raises(UsageError, match="not finite on an input of 10 tokens"):
        model_of(NanFromSeven()).sample([0, 1, 1], 6)


def test_the_loss_is_per_token_and_the_mean_of_means_has_its_own_name():
    recipe = dataclasses.replace(recipe_of(), task=Zeros(most=8, other=1))
    (score,) = scores(recipe, [3], np.log([[0.9, 0.1]]))
    short = 16 * score.metrics["exact_match"].item()  # The model gets just those right.
    easy, hard = -short * np.log(0.9), -(16 - short) * np.log(0.1)
    assert 0 < short < 16
    assert score.metrics["loss"] == pytest.approx((easy + 8 * hard) / (short + 8 * (16 - short)))
    assert score.metrics["loss_per_example"] == pytest.approx((easy + hard) / 16)
