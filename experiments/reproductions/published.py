"""The published figures, and how near ours must be. Tolerances are committed before the run."""

import dataclasses
import math
from typing import Any

from scipy import stats

_PRECISION = 0.01  # No tolerance is narrower than the last digit that the figures are quoted to.


@dataclasses.dataclass(frozen=True)
class Figure:
    """The mean of the rows of curves.csv that `where` keeps. It may name columns of runs.csv."""

    paper: str
    quantity: str
    published: float
    tolerance: float
    config: str
    where: dict[str, Any]
    fitted_only: bool = False  # The authors leave out the runs that never reach `train.stop_at`.


def spread(share: float, deviation: float, runs: int, seeds: int, examples: int) -> float:
    """The 95% bound on the gap between a mean of their `runs` and one of our `seeds`.

    `deviation` is that of their runs. Each side also has a test set of so many `examples`.
    """
    of_runs = stats.t.ppf(0.975, runs - 1) if runs > 1 else 2.0
    of_seeds = of_runs * deviation * math.sqrt(1 / runs + 1 / seeds)
    of_examples = 2 * math.sqrt(2 * share * (1 - share) / examples)
    return max(_PRECISION, round(math.hypot(of_seeds, of_examples), 3))


def _first_bit(scaled: bool, length: int, share: float, deviation: float) -> Figure:
    """The authors publish a plot. These are the 20 logged runs of a replication, at step 10,000.

    They are in experiments/generalize of giacomocamposampiero/palindrome-transformer, at 681d35d.
    """
    encoding = "marked+ssmax(learned=False)" if scaled else "marked"
    return Figure(
        "Chiang and Cholak 2022",
        f"First of 1,000 bits, trained on {length}: {'scaled' if scaled else 'plain'} attention",
        share,
        spread(share, deviation, runs=20, seeds=20, examples=100),
        "first_bit",
        {"encoding": encoding, "train.max_length": length, "metric": "accuracy", "x": 1000},
    )


# A figure of one run borrows the deviation of the only small model whose runs Huang et al. log
# whether they fit or not: majority with no encoding, 16 runs. It is by the range's first length.
_OF_ONE_RUN = {1: 0.024, 101: 0.090}


def _huang(
    task: str, rows: int, first: int, share: float, deviation: float | None, runs: int, seeds: int
) -> Figure:
    """Exact match on 50 lengths, from the logs in algorithmic/. `rows` is 0 for no encoding."""
    encoding = f"shifted(max_position={rows})+learned(max_position={rows})" if rows else "none"
    words = f"{task.replace('_', ' ').capitalize()}, lengths {first} to {first + 49}"
    deviation = _OF_ONE_RUN[first] if deviation is None else deviation
    return Figure(
        "Huang et al. 2024",
        f"{words}: {'shifted table' if rows else 'no encoding'}",
        share,
        spread(share, deviation, runs, seeds, examples=2000),
        f"huang:{task}",
        {"encoding": encoding, "metric": "exact_match", "x": tuple(range(first, first + 50))},
        fitted_only=runs == 5,
    )


def _flip_flop(encoding: str, ignore: float, error: float, deviation: float) -> Figure:
    """Each figure is of one run. `deviation` is between the table's three methods that fail."""
    return Figure(
        "Yang et al. 2025",
        f"Flip-flop in one layer, {ignore:.0%} ignores: `{encoding}`",
        1 - error,
        spread(1 - error, deviation, runs=1, seeds=3, examples=1024 * round(128 * (1 - ignore))),
        "flip_flop_one_layer",
        {"encoding": encoding, "metric": "accuracy", "axis": "density", "x": ignore},
    )


FIGURES = [
    # Its score is of 240 random windows, and other users' logs of the recipe reach 1.915.
    Figure(
        "nanoGPT",
        "Shakespeare, loss in nats a character",
        1.88,
        0.04,
        "nanogpt",
        {"metric": "loss", "axis": "length", "x": 64},
    ),
    _huang("unique_copy", 303, 101, 0.9874, 0.0164, runs=5, seeds=3),
    _huang("unique_copy", 0, 1, 0.212, None, runs=1, seeds=3),
    _huang("unique_copy", 0, 101, 0.0, 0.0, runs=1, seeds=3),  # As in all their runs without one.
    _huang("repeat_copy", 303, 1, 1.0, None, runs=1, seeds=3),
    _huang("repeat_copy", 303, 101, 0.0, 0.0, runs=1, seeds=3),  # As in all their larger runs.
    _huang("repeat_copy", 0, 1, 0.416, None, runs=1, seeds=3),
    _huang("binary_majority", 154, 101, 0.9996, 0.0004, runs=5, seeds=5),
    _huang("binary_majority", 0, 101, 1.0, 0.0, runs=5, seeds=5),
    _huang("majority", 154, 101, 0.618, None, runs=1, seeds=5),
    _huang("majority", 0, 101, 0.8924, 0.090, runs=16, seeds=5),
    _huang("sort", 303, 101, 0.5765, None, runs=1, seeds=3),
    _huang("sort", 0, 101, 0.826, None, runs=1, seeds=3),
    # A guess passes both figures at 101, so this one was added after the run, by the same rule.
    _huang("parity", 154, 1, 1.0, None, runs=1, seeds=3),
    _huang("parity", 154, 101, 0.707, None, runs=1, seeds=3),
    _huang("parity", 0, 101, 0.5635, None, runs=1, seeds=3),
    _first_bit(False, 10, 0.534, 0.036),
    _first_bit(True, 10, 0.974, 0.116),
    _first_bit(False, 30, 0.726, 0.182),
    _first_bit(True, 30, 1.0, 0.0),
    _first_bit(False, 100, 0.903, 0.177),
    _first_bit(True, 100, 1.0, 0.0),
    # It is read off a plot, and runs stop at 0.99.
    Figure(
        "Arora et al. 2023",
        "Recall of 4 pairs in 64 tokens, 64 wide",
        1.0,
        0.02,
        "mqar",
        {"metric": "accuracy", "x": 64},
    ),
    _flip_flop("path", 0.8, 0.0, 0.0),
    _flip_flop("path", 0.98, 0.000001, 0.0),
    _flip_flop("rope", 0.8, 0.069, 0.0135),
    _flip_flop("rope", 0.98, 0.403, 0.020),
]
