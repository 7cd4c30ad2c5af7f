"""Graph tasks against a plain search, and the symmetries of the encodings."""

import jax
import numpy as np
import pytest
from scipy.sparse import csgraph
from segments import graph_context
from tiny import recipe_of

from pe_research.core import attend, make_key
from pe_research.encodings import parse_encoding
from pe_research.encodings.graphs.reading_order import neighbours, ranks
from pe_research.errors import UsageError
from pe_research.tasks import parse_task
from pe_research.training.modalities.sequences import SequenceSampler


def graph(size, *edges):
    matrix = np.zeros((size, size), np.int8)
    matrix[tuple(np.transpose(edges))] = 1
    return matrix


# A cycle with a tail, a star whose leaves repeat an eigenvalue, and a lone node.
PIECES = graph(9, (0, 1), (1, 2), (2, 0), (2, 3), (4, 5), (4, 6), (4, 7))
ORDER = np.random.default_rng(0).permutation(9)


def one(spec):
    return parse_encoding(spec).parts[0]


def eigenpairs(spec, edges, **options):
    return jax.device_get(
        jax.jit(lambda a: one(spec).eigenpairs(graph_context(a, **options)))(edges)
    )


@pytest.mark.parametrize("spec", ["reachability", "graph_distance(acyclic=True)"])
def test_answers_are_right_balanced_and_the_same_at_any_capacity(spec):
    task = parse_task(spec)
    small, large = (jax.jit(SequenceSampler(task, size, 32, 0, 1).batch) for size in (9, 14))
    for n in (1, 9):
        batch, padded = jax.device_get((small(make_key(0), n), large(make_key(0), n)))
        size = batch.length
        assert size == max(n, task.output_vocab + 1)
        assert (batch.tags["edges"] == padded.tags["edges"][:, :9, :9]).all()
        assert (batch.scored == padded.scored[:, :9]).all()
        assert (batch.scored[:, 1:] != batch.untrained[:, 1:]).all()
        for edges, tokens, scored in zip(
            batch.tags["edges"], batch.tokens, batch.scored, strict=True
        ):
            hops = csgraph.shortest_path(edges, indices=0)[1:size]
            expected = np.isfinite(hops) if spec == "reachability" else np.minimum(hops, 4) - 1
            assert (tokens[1:size] == expected).all() and edges.sum() == edges[:size, :size].sum()
            counts = np.bincount(tokens[scored], minlength=task.output_vocab)
            assert counts.min() == counts.max() > 0
            assert not task.acyclic or not np.linalg.matrix_power(edges.astype(int), 9).any()


@pytest.mark.parametrize(
    "spec",
    ["rwse", "lcp", "lcp(curvature='forman')", "directional_walk", "directional_walk(use='pairs')"],
)
def test_relabelling_the_nodes_relabels_the_output(spec):
    encoding, x = parse_encoding(spec), np.random.default_rng(0).normal(size=(9, 16)).astype("f")

    @jax.jit
    def layer(edges, x):
        ctx = graph_context(edges)
        params = encoding.params_at(encoding.init_all(make_key(0), ctx.dims), 0)
        heads = encoding.embed(params, x, ctx).reshape(9, 2, 8)
        return attend(encoding, params, heads, heads, heads, ctx).out

    out = layer(PIECES, x)
    np.testing.assert_allclose(layer(PIECES[ORDER][:, ORDER], x[ORDER]), out[ORDER], atol=1e-5)
    assert abs(layer(0 * PIECES, x) - out).max() > 0.01


@pytest.mark.parametrize("spec", ["laplacian(k=11)", "magnetic_laplacian(k=11)"])
def test_eigenspaces_follow_a_relabelling_and_padding_changes_no_vector(spec):
    values, vectors = eigenpairs(spec, PIECES)
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.diag(np.arange(11) < 9), atol=1e-5)
    padded = eigenpairs(spec, PIECES, padding=4)[1]
    np.testing.assert_allclose(padded, np.pad(vectors, [(0, 4), (0, 0)]), atol=1e-5)
    moved = eigenpairs(spec, PIECES[ORDER][:, ORDER])[1]
    for value in values:
        own, other = (v[:, abs(values - value) < 1e-3] for v in (vectors[ORDER], moved))
        np.testing.assert_allclose(own @ own.conj().T, other @ other.conj().T, atol=1e-5)


def test_each_component_has_a_zero_eigenvalue():
    assert (eigenpairs("laplacian", PIECES)[0] < 1e-5).sum() == 3


def test_signs_are_drawn_evenly():
    path = graph(5, *((n, n + 1) for n in range(4)))
    draw = jax.jit(
        jax.vmap(lambda s: one("laplacian(k=5)").eigenpairs(graph_context(path, seed=s))[1])
    )
    vectors = np.asarray(draw(np.arange(400)))
    cosines = np.cos(np.pi * np.outer(np.arange(5) + 0.5, np.arange(5)) / 5)
    signs = (vectors * cosines / np.linalg.norm(cosines, axis=0)).sum(1)
    np.testing.assert_allclose(abs(signs), 1, atol=1e-5)
    assert (signs[:, 0] > 0).all() and abs(signs[:, 1:].mean(0)).max() < 0.2


def test_the_magnetic_phase_falls_along_a_path():
    path = graph(5, *((n, n + 1) for n in range(4)))
    values, vectors = eigenpairs("magnetic_laplacian(k=1, q=0.05, absolute=True)", path)
    assert values[0] < 1e-6
    np.testing.assert_allclose(np.angle(vectors[:, 0]), 0.1 * np.pi * (2 - np.arange(5)), atol=1e-5)


def test_reading_order_ranks_each_node_s_neighbours():
    ctx = graph_context(graph(6, (1, 3), (4, 3), (5, 3), (3, 0)), padding=2)
    found = np.where(neighbours(ctx), ranks(ctx), -1)
    assert found[3].tolist() == [-1, 0, -1, -1, 1, 2, -1, -1] and found[0, 3] == 0
    visible = one("reading_order").mask({}, ctx.visible, ctx)
    assert np.flatnonzero(visible[3]).tolist() == [1, 3, 4, 5] and visible[2].sum() == 1


def test_a_decoder_is_refused():
    with pytest.raises(UsageError, match=r"Set model\.kind to 'encoder'"):
        recipe_of(task="reachability", encoding="rwse", model__kind="decoder")
