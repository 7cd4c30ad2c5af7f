"""Each measure of `inspect` finds what was planted, and finds nothing where nothing was."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pe_research.analysis import diagnostics as measures
from pe_research.analysis.diagnostics.arrays import mean_by
from pe_research.analysis.diagnostics.attention import without_diagonals
from pe_research.analysis.diagnostics.rotary import contributions, find_pairs

PLACES = np.arange(8)
OFFSET = PLACES[:, None] - PLACES
NEIGHBOURS, HALVES = PLACES // 2, PLACES % 4


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def turned(vectors, angles):
    """(..., T, H, D) vectors, with neighbouring channels turned by (T, D/2) angles."""
    z = (vectors[..., ::2] + 1j * vectors[..., 1::2]) * np.exp(1j * angles)[:, None]
    return np.stack([z.real, z.imag], -1).reshape(vectors.shape)


def test_entropy_is_the_log_of_the_keys_that_share_a_row():
    uniform = np.tri(8) / (PLACES[:, None] + 1)
    found = measures.attention_entropy(np.stack([uniform, uniform / 3, np.eye(8)]))
    assert_allclose(found, [np.log(PLACES + 1).mean()] * 2 + [0])
    assert_allclose(measures.attention_entropy(np.array([[0, 0], [0.5, 0.5]])), np.log(2))


def test_distance_is_that_of_a_fixed_offset():
    weights, apart = np.stack([np.eye(8, k=-3), np.eye(8)]), np.abs(OFFSET).astype(float)
    assert_allclose(measures.attention_distance(weights, apart), [3, 0])
    weights[:, :, 0], apart[:, 0] = 9, np.nan
    assert_allclose(measures.attention_distance(weights, apart), [3, 0])


def test_means_by_label_count_only_what_they_are_told_to():
    values = np.stack([OFFSET + 1.0, OFFSET - 1.0])
    labels = np.where(OFFSET > 2, np.nan, OFFSET)[..., None]
    values[:, :, 0] = -np.inf
    distinct, means = mean_by(values, labels, (OFFSET >= 0) & (PLACES > 0))
    assert distinct.ravel().tolist() == [*range(-7, 3)]
    assert_allclose(means, [np.nan] * 7 + [0, 1, 2])


def test_a_receptive_field_counts_every_sequence_equally():
    norms = np.array([[0, 0, 0, 1000], [0, 1, 1, 0], [0, 0, 0, 0]])
    field = measures.receptive_field(norms, np.array([3, 2, 1, 0]))
    assert field.share.tolist() == [0, 0.25, 0.25, 0.5] and field.reach == 2
    for far, reach in [(0.009, 0), (0.011, 7)]:
        assert measures.receptive_field(np.array([[far, 1 - far]]), np.array([7, 0])).reach == reach


def test_the_probe_reads_one_hot_positions():
    states = np.concatenate([np.tile(np.eye(8), (64, 1, 1)), noise(64, 8, 8)], -1)
    assert measures.position_probe(states) == (0, (8**2 - 1) / (3 * 8), 8 / 4)


def test_the_probe_gains_nothing_from_noise_that_it_can_learn_by_heart():
    found = measures.position_probe(noise(64, 8, 48))
    assert found.middle < found.error == pytest.approx(found.random, rel=0.2)


def test_the_probe_measures_its_error_on_the_grid():
    coords = np.array([[0, 0], [0, 1], [5, 0], [5, 1]])
    only_rows = np.tile(np.eye(2)[[0, 0, 1, 1]], (8, 1, 1))
    assert measures.position_probe(only_rows, coords).error == 0.5


def test_adjacency():
    running_means = np.tri(8) / (PLACES[:, None] + 1)
    assert measures.adjacency(running_means[None]) == 1
    like_the_earliest = np.column_stack([0.9**PLACES, np.eye(8)])
    assert measures.adjacency(like_the_earliest[None]) == 0
    assert measures.adjacency(np.ones((1, 8, 4))) == 0.5
    assert measures.adjacency(noise(500, 8, 16)) == pytest.approx(0.5, abs=0.02)


def test_variance_shrinks_only_under_a_causal_average():
    tokens = noise(2000, 8, 16)
    causal = tokens.cumsum(1) / (PLACES[:, None] + 1) + 5 * noise(8, 16)
    found = measures.variance_shrinkage(causal)
    assert_allclose(found.variance, 1 / (PLACES + 1), rtol=0.04)
    assert found.slope == pytest.approx(-1, abs=0.02)
    some = measures.variance_shrinkage(causal[:, [1, 3, 7]], np.array([2, 4, 8]))
    assert some.slope == pytest.approx(-1, abs=0.03)
    both_ways = np.broadcast_to(tokens.mean(1, keepdims=True), tokens.shape)
    assert measures.variance_shrinkage(both_ways).slope == pytest.approx(0, abs=1e-9)
    assert np.isnan(measures.variance_shrinkage(np.ones((4, 8, 2))).slope)


def test_the_parts_of_a_decomposition_add_up():
    states = noise(20, 8, 6) + noise(8, 6, seed=1) + noise(20, 1, 6, seed=2) + 3
    found = measures.decomposition(states)
    parts = np.broadcast_arrays(found.mean, found.position, found.context[:, None], found.residual)
    assert_allclose(sum(parts), states)
    assert_allclose(sum((part**2).sum() for part in parts), (states**2).sum())
    for part, axis in [(parts[1], 1), (parts[2], 0), (parts[3], 0), (parts[3], 1)]:
        assert_allclose(part.mean(axis), 0, atol=1e-12)


def test_a_decomposition_finds_a_planted_ellipse():
    angle, position = 2 * np.pi * PLACES / 8, np.zeros((8, 6))
    position[:, 0], position[:, 1] = 2 * np.cos(angle), np.sin(angle)
    signs = np.resize([1, -1], (200, 1, 1))
    found = measures.decomposition(position + 3 * signs * np.eye(6)[2])
    assert_allclose(found.spectrum, [4, 2, 0, 0, 0, 0], atol=1e-9)
    assert found.rank == 2 and found.stable_rank == pytest.approx(1.25)
    assert found.relative_norm == pytest.approx(4 / (3 * 8**0.5))
    assert found.incoherence == pytest.approx(0, abs=1e-9)
    along = measures.decomposition(position * np.eye(6)[1] + 1e-3 * np.eye(6)[1] * signs)
    assert along.incoherence > 0.7  # Two of the eight positions are at the mean.
    assert measures.decomposition(position + noise(200, 8, 6)).rank == 2


@pytest.mark.parametrize("shape", [(384, 8, 16), (384, 64, 16), (32, 16, 64)])
def test_sampling_noise_has_no_rank(shape):
    assert measures.decomposition(noise(*shape) * np.geomspace(1, 10, shape[-1])).rank == 0


def test_the_causal_pattern_is_the_papers():
    found = measures.causal_pattern(np.eye(8))
    assert_allclose(found[3, :4], [0.116110, 0.132559, 0.144743, 1], atol=1e-6)
    g = 2 / (np.e + PLACES)
    h = np.sqrt((2 * np.e + PLACES) ** 2 + PLACES) / (np.e + PLACES)
    assert_allclose(found[OFFSET > 0], ((g / h)[:, None] / h)[OFFSET > 0])
    assert np.isnan(found[OFFSET < 0]).all()
    assert np.ptp(measures.causal_pattern(np.eye(8), causal=False)[OFFSET != 0]) < 1e-12


def test_removing_diagonals_leaves_only_what_distance_cannot_explain():
    logits = np.where(OFFSET > 0, np.cos(OFFSET), np.nan)
    expected = 0 * logits
    logits[6, 0] += 1
    expected[6, 0], expected[7, 1] = 0.5, -0.5
    assert_allclose(without_diagonals(logits, OFFSET), expected, atol=1e-12)


def test_a_neuron_that_fires_in_one_half_gives_one_bit():
    neurons = np.maximum(noise(400, 8, 4), 0)
    neurons[..., 1], neurons[..., 2], neurons[..., 3] = PLACES < 4, 0, PLACES + 1
    found = measures.positional_neurons(neurons)
    assert_allclose(found.information, [0, np.log(2), 0, 0], atol=0.002)
    assert_allclose(found.fires, [0.5, 0.5, 0, 1], atol=0.03)
    # Uncorrected, so few sequences would give 0.03.
    assert measures.positional_neurons(noise(16, 64, 100)).information.mean() < 0.005


def test_channels_are_told_apart_by_size_and_by_shape():
    states, ramp = noise(2000, 8, 16), (PLACES - PLACES.mean()) / PLACES.std()
    states[..., 1] += ramp
    states[..., 2] -= 20 * ramp
    states[..., 3] += 2 * ramp**2 / (ramp**2).std() - 2
    states[..., 4] *= 20
    found = measures.positional_channels(states)
    assert_allclose(found.explained, [0, 1 / 2, 400 / 401, 4 / 5] + [0] * 12, atol=0.015)
    assert found.index[found.outlier].tolist() == [2, 4]
    assert found.index[found.monotone].tolist() == [1, 2]
    assert measures.positional_channels(noise(16, 64, 100)).explained.mean() < 0.01


def test_a_channel_may_be_monotone_along_either_axis_of_a_grid():
    coords = np.indices((4, 5)).reshape(2, -1).T
    planted = np.column_stack([coords, coords.sum(1) % 2])
    found = measures.positional_channels(planted + 0.1 * noise(100, 20, 3), coords)
    assert found.monotone.tolist() == [True, True, False]


def test_frequency_usage():
    vectors = noise(2000, 8, 2, 8)
    usage = measures.frequency_usage(vectors, NEIGHBOURS)
    assert_allclose(usage, np.sqrt(np.pi / 2), rtol=0.02)
    assert_allclose(measures.frequency_usage(turned(vectors, noise(8, 4)), NEIGHBOURS), usage)
    planted = np.array([0, 3, 0, 0, 0, 4, 0, 0]).reshape(1, 1, 1, 8)
    assert measures.frequency_usage(planted, HALVES).tolist() == [[0, 5, 0, 0]]
    assert measures.frequency_usage(planted, NEIGHBOURS).tolist() == [[3, 0, 4, 0]]


def test_pairs_are_found_from_the_fastest():
    units = np.broadcast_to(np.eye(8)[:, None, None], (8, 8, 1, 8))
    coords = PLACES[:, None]
    found = find_pairs(turned(units, coords * np.array([0.1, 0, -1, 0.5])), coords)
    assert found.pair_of.tolist() == [[2, 2, 3, 3, 0, 0, 1, 1]]
    assert_allclose(found.frequency, [[1, 0.5, 0.1, 0]])
    assert find_pairs(units * (1 + coords[..., None]), coords) is None
    assert find_pairs(noise(8, 8, 1, 8), coords) is None


def test_only_a_planted_channel_is_massive_at_any_scale():
    vectors = np.sign(noise(4, 8, 2, 16))
    assert not measures.massive_values(vectors).massive.any()
    vectors[:, :, 1, 11] *= 9
    vectors[:, :, 0, 3] *= 6  # 4.6 times the mean, which it raises.
    for scale in (1, 1e-3):
        found = measures.massive_values(scale * vectors)
        assert np.argwhere(found.massive).tolist() == [[1, 11]]
        assert found.size[1, 11] == pytest.approx(6)


@pytest.mark.parametrize("pair_of", [NEIGHBOURS, HALVES])
def test_contributions_sum_to_the_product(pair_of):
    q, k = noise(5, 2, 8), noise(7, 2, 8, seed=1)
    parts = contributions(q, k, pair_of)
    assert_allclose(parts.sum(1), np.einsum("qhd,khd->hqk", q, k))
    assert_allclose(parts[1, 3], (q[:, 1] * (pair_of == 3)) @ k[:, 1].T)


def test_positional_heads():
    # The one query is at distance j from key j, which fills one pair in each head.
    pair = np.array([[0, 3, 2], [1, 2, 2], [2, 1, 2], [3, 0, 2]])
    k = (pair[..., None] == NEIGHBOURS).astype(float)
    found = measures.positional_heads(np.ones((1, 1, 3, 8)), k[None], NEIGHBOURS, PLACES[None, :4])
    assert_allclose(found.dominant, pair.T)
    assert_allclose(found.score, [1, -1, 0])


def test_drift_is_a_mean_over_the_queries_that_see_a_key():
    first = np.tri(8) / (PLACES[:, None] + 1)
    second = first.copy()
    second[7, [0, 6]] += [0.1, -0.1]
    assert_allclose(
        measures.bf16_drift(first, second, OFFSET >= 0), [0.1 / 8, 0, 0, 0, 0, 0, 0.1 / 2, 0]
    )
    assert not measures.bf16_drift(first, first, OFFSET >= 0).any()


def test_lost_in_the_middle():
    oracle = measures.lost_in_the_middle(np.ones((5, 100), bool))
    assert (oracle.accuracy == 1).all() and oracle.gap == 0
    found = measures.lost_in_the_middle(np.arange(100) < np.array([[50], [10], [100]]))
    assert found.accuracy.tolist() == [0.5, 0.1, 1] and found.gap == 0.9
    assert_allclose(found.low, [0.4038, 0.0552, 0.9630], atol=1e-4)
    assert_allclose(found.high, [0.5962, 0.1744, 1], atol=1e-4)


def test_a_basin_needs_both_ends_above_the_middle():
    slot = np.array([[-1, 0, 0, 0, 1, 2, 2, 3]])
    basin, falling = [99, 2, 3, 4, 1, 1, 1, 2], [99, 4, 4, 4, 3, 1, 1, 1]
    profile = measures.attention_by_slot(np.array([basin, falling])[None, :, None], slot)
    assert profile.tolist() == [[3, 1, 1, 2], [4, 3, 1, 1]]
    assert measures.attention_basin(profile).tolist() == [2, 0.5]
