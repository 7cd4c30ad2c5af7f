"""Identities of the methods for text and frames, and the tags of their task."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from segments import clip, mixed_context, text
from tiny import recipe_of

from pe_research.core import make_key
from pe_research.encodings import parse_encoding
from pe_research.encodings.multimodal.segments import TAGS, Clips
from pe_research.errors import UsageError
from pe_research.tasks import parse_task
from pe_research.training.modalities.sequences import SequenceSampler

MIXED = [text(2), clip(2, 2, 3), text(1), clip(1, 3, 3), text(2)]


def turned(spec, ctx):
    encoding = parse_encoding(spec)
    x = np.random.default_rng(0).normal(size=(len(ctx.keys.ids), 4, 16)).astype(np.float32)
    return jax.jit(lambda x: encoding.qkv({}, x, x, x, encoding.locate({}, ctx, 0))[0])(x)


def positions(spec, segments, **fields):
    return np.asarray(
        parse_encoding(spec).locate({}, mixed_context(segments, **fields), 0).keys.pos
    )[:, 0]


def ids(spec, segments):
    ctx = mixed_context(segments)
    return np.asarray(parse_encoding(spec).parts[0].ids(Clips.of(ctx), ctx))


@pytest.mark.parametrize(
    ("spec", "layout"),
    [(name, "half") for name in ("mrope", "mrope_interleaved", "mhrope", "vrope")]
    + [(name, "interleaved") for name in ("rope_spacetime", "v2pe", "rope_dhr", "cca")],
)
def test_text_alone_gets_plain_rope(spec, layout):
    ctx = mixed_context([text(7)])
    np.testing.assert_allclose(
        turned(spec, ctx), turned(f"rope(layout='{layout}')", ctx), atol=1e-6
    )


def test_one_frame_of_rope_spacetime_is_axial():
    ctx = mixed_context([clip(1, 2, 3)])
    on_grid = ctx.with_keys(coords=jnp.indices((2, 3)).reshape(2, -1).T)
    on_grid = on_grid.replace(dims=type(ctx.dims)(width=64, heads=4, axes=2))
    np.testing.assert_allclose(
        turned("rope_spacetime", ctx), turned("rope(base=100)", on_grid), atol=1e-6
    )


def test_references_stand_apart_and_frames_count_on():
    found = ids("rope_reference", [*MIXED, clip(2, 1, 1), text(1), clip(1, 1, 1)])
    assert found[[0, 2, 13, 15, 23]].tolist() == [
        [0, 0, 0],
        [0, 0, 0],
        [1, 1, 2],
        [0, 80, 80],
        [0, 82, 82],
    ]
    assert found[-4:].tolist() == [[2, 0, 0], [3, 0, 0], [0, 0, 0], [1, 80, 80]]


def test_v2pe_draws_a_step_for_each_clip_in_training_only():
    segments = [text(1), clip(1, 1, 2)] * 60
    steps = np.diff(positions("v2pe(halvings=2)", segments, train=True), prepend=-1).reshape(-1, 3)
    assert (steps[:, 0] == 1).all() and (steps[:, 1] == steps[:, 2]).all()
    assert set(steps[:, 1]) == {1, 0.5, 0.25}
    assert set(np.diff(positions("v2pe(delta=0.5)", segments))) == {1, 0.5}


@pytest.mark.parametrize("side", [2, 4, 5])
def test_a_frame_of_any_size_takes_up_one_thumbnail(side):
    found = positions("rope_dhr(tile_side=2)", [text(1), clip(2, side, side), text(1)])
    assert found[-1] == 9 and set(found[1:-1]) == set(range(1, 9))


def test_cca_sees_rings_from_the_outside_in():
    ctx = mixed_context([text(1), clip(2, 3, 3), text(1)])
    expected = np.tri(20, dtype=bool)
    for first in (1, 10):
        expected[first : first + 9, first : first + 9] = True
        expected[first : first + 9, first + 4] = np.arange(9) == 4
    assert (parse_encoding("cca").parts[0].mask({}, ctx.visible, ctx) == expected).all()


def test_the_task_tags_its_frames():
    task = parse_task("frame_lookup(side=2)")
    batch = jax.device_get(
        jax.jit(SequenceSampler(task, 5, 32, 1, task.input_vocab).batch)(make_key(0), 3)
    )
    cuts = set()
    for row, tokens in enumerate(batch.tokens):
        cuts.add(cut := [task.symbols[t].isalpha() for t in tokens[1:14]].index(True) // 4)
        segments = [text(1), clip(cut, 2, 2), text(1), clip(3 - cut, 2, 2), text(len(tokens) - 14)]
        expected = mixed_context(segments).keys.tags
        assert all((batch.tags[name][row] == expected[name]).all() for name in TAGS)
    assert cuts == {1, 2, 3}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("mrope(sections=[1, 1, 1])", "Give three sections"),
        ("mhrope", "Raise model.heads"),
        ("randomized+mrope", "needs the positions 0, 1, 2"),
        ("v2pe+learned", "whole numbers"),
    ],
)
def test_refusals(spec, words):
    with pytest.raises(UsageError, match=words):
        recipe_of(task="frame_lookup", encoding=spec, model__kind="decoder")
