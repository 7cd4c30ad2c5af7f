"""Compares drawn outcomes with their exact distribution."""

import collections
import math

import numpy as np


def assert_distributed(outcomes, probabilities):
    """A chi-squared test, which a correct sampler fails about once in a million seeds."""
    assert math.isclose(sum(probabilities.values()), 1)
    counts = collections.Counter(outcomes)
    assert counts.keys() <= probabilities.keys()
    expected = np.array(list(probabilities.values())) * counts.total()
    assert expected.min() >= 5, "too few samples for this test"
    statistic = np.sum(
        (np.array([counts[key] for key in probabilities]) - expected) ** 2 / expected
    )
    if freedom := len(probabilities) - 1:
        # Wilson and Hilferty: the cube root of the statistic is close to normal.
        variance = 2 / (9 * freedom)
        assert (statistic / freedom) ** (1 / 3) < 1 - variance + 4.75 * math.sqrt(variance)


def uniform(outcomes):
    outcomes = list(outcomes)
    return dict.fromkeys(outcomes, 1 / len(outcomes))
