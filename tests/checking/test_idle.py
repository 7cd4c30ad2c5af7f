"""A spec is refused if a part or an option does nothing in its run, and only then."""

import numpy as np
import pytest

from pe_research.checking import ablation, idle
from pe_research.checking.idle import require_effect
from pe_research.core import UsageError
from pe_research.runs.plugins import use_plugins
from pe_research.sweep.expansion import expand
from tests.support import idle_methods
from tests.support.tiny import TINY, VIT

ONE_LENGTH = {"train__min_length": 6, "eval__lengths": [6]}  # Each length is a program more.


@pytest.fixture(autouse=True)
def plugin():
    use_plugins([idle_methods.__file__])


@pytest.fixture(autouse=True)
def trials_that_do_not_raise(monkeypatch):
    """A trial that raises accepts its spec, which must not be why a test passes."""
    unchanged = ablation._unchanged

    def strict(*arguments):
        try:
            return unchanged(*arguments)
        except Exception as error:
            pytest.fail(repr(error))

    monkeypatch.setattr(ablation, "_unchanged", strict)


def require(encoding, config=TINY, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    sweep = expand(config, {"encoding": encoding, **overrides})
    require_effect(sweep.runs[0].recipe(), sweep.evaluation)


def require_on_text(encoding, folder, *documents):
    for number, document in enumerate(documents):
        (folder / f"part{number:02}.txt").write_text(document)
    task = f"text(path={str(folder)!r})"
    require(encoding, task=task, model__kind="decoder", eval__tokens=18, eval__examples=512)


def words(count, seed=0):
    letters = np.random.default_rng(seed).choice(list("abcdefghijklmnop"), (count, 4))
    return " ".join(map("".join, letters))


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(ablation, "_unchanged", lambda *_: pytest.fail("A model was run."))


@pytest.fixture
def few_draws(monkeypatch):
    """For effects that depend on the sizes alone, which every example shows alike."""
    few = {mode: min(count, 8) for mode, count in ablation._MOST_EXAMPLES.items()}
    monkeypatch.setattr(ablation, "_MOST_EXAMPLES", few)


def test_a_part_that_a_later_one_cancels_is_refused():
    require("rope+unit_norm+query_scale")
    with pytest.raises(UsageError, match=r"^query_scale has no effect.*unit_norm.*Reorder"):
        require("rope+query_scale+unit_norm", **ONE_LENGTH)


def test_a_part_that_a_later_one_only_weakens_is_accepted():
    require("query_scale+damped", **ONE_LENGTH)


def test_a_window_must_hide_a_key_at_some_tested_length(few_draws):
    # The longest example has 18 tokens, and the longest in training 12.
    require("sliding_window(window=17)")
    with pytest.raises(UsageError, match=r"^sliding_window\(window=18\) has no effect.*length 9"):
        require("sliding_window(window=18)")


def test_an_option_that_the_sizes_leave_idle_is_refused(few_draws):
    # A decoder has a bucket for each distance below 16.
    with pytest.raises(UsageError, match=r"t5's option max_distance has no effect.*default, 128"):
        require("t5(max_distance=20)", model__kind="decoder", **ONE_LENGTH)
    require("t5(max_distance=20)", model__kind="decoder")


def test_an_option_for_other_grids_needs_one(few_draws):
    require("learned_2d(resize='bilinear')", VIT, eval__resolutions=[8, 12])
    with pytest.raises(UsageError, match="learned_2d's option resize has no effect"):
        require("learned_2d(resize='bilinear')", VIT, eval__resolutions=[8])


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [
        ("anchor+rope", "is one document"),
        ("document_mask+rope", "is one document"),
        ("bipe", "has no sentence ends"),
        ("rope+hirope", "has no sentence ends"),
    ],
)
def test_text_must_have_what_a_method_works_by(encoding, cause, tmp_path, no_trials):
    with pytest.raises(UsageError, match=cause):
        require_on_text(encoding, tmp_path, words(2000))


def test_rare_structure_in_text_is_enough(tmp_path, no_trials):
    require_on_text("anchor", tmp_path, *(words(2000, seed) for seed in range(20)))


def test_one_rare_token_is_enough(tmp_path):
    require_on_text("shy(when='tilde')", tmp_path, f"{words(900)}~{words(2000, 1)}")


@pytest.mark.parametrize("when", ["midway", "seldom", "backward", "large", "deep"])
def test_an_effect_that_seldom_shows_is_found(when):
    layers = 2 if when == "deep" else 1
    require(f"shy(when={when!r})", model__layers=layers, **ONE_LENGTH)


def test_an_effect_after_the_last_step_is_none():
    with pytest.raises(UsageError, match="shy's option when has no effect"):
        require("shy(when='midway')", train__steps=11, **ONE_LENGTH)


@pytest.mark.parametrize("encoding", ["learned(init_scale=0.02)", "rope(base=10001)"])
def test_initial_values_and_small_changes_are_effects(encoding):
    require(encoding)


@pytest.mark.parametrize(
    "encoding",
    [
        "none",
        "rope",
        "rope(rotary_width=8, layers=[0])",  # What the defaults come to in this model.
        "learned(max_position=64)",
        "kerple(floor=0.001)",
        "bam(eps=1e-9)",
        "rope+attention_buckets",
    ],
)
def test_some_specs_need_no_trial(encoding, no_trials):
    require(encoding)


def test_a_model_that_is_too_large_to_try_is_accepted(no_trials):
    require("rope+sliding_window(window=200000)", eval__lengths=[50_000])


def test_a_spec_is_tried_once_in_a_process(monkeypatch):
    require("randomized(max_position=128)+rope")
    monkeypatch.setattr(idle, "without_effect", lambda *_: pytest.fail("It was tried again."))
    require("randomized(max_position=128)+rope", train__learning_rate=0.1)
