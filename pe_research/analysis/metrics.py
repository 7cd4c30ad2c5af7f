"""What each metric means. The rest of `analysis` asks this table, and never which modality."""

import dataclasses
import math
from collections.abc import Set
from typing import Any

from pe_research.kinds import FOR_GENERATED

SHARE, NON_NEGATIVE = (0.0, 1.0), (0.0, math.inf)


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str  # As in curves.csv.
    label: str  # With its unit, as on an axis.
    bounds: tuple[float, float] = (-math.inf, math.inf)
    is_loss: bool = False  # Lower is better, and a model can do far worse than the baseline.
    # What `chance` is the score of. Rows of the metric BASELINE_NAME give it for each protocol.
    baseline: str = "chance"
    about: str = ""  # For the page's terms.
    related: tuple[str, ...] = ()  # Metrics that the page also lists at each size.
    unused_keys: Set[str] = frozenset()  # Settings that its tasks ignore.

    @property
    def words(self) -> str:
        return self.name.replace("_", " ")

    @property
    def is_share(self) -> bool:
        """Whether 1 is a perfect score. Only then can a task count as solved."""
        return self.bounds == SHARE

    @property
    def sign(self) -> int:
        """A score times this is higher when it is better."""
        return -1 if self.is_loss else 1

    @property
    def worst(self) -> float:
        """What a score that is not finite counts as."""
        return 0.0 if self.is_share else -self.sign * math.inf

    @property
    def direction(self) -> str:
        """Where a reader could not assume it."""
        return "lower is better" if self.is_loss else "" if self.is_share else "higher is better"


_ROWS = [
    Metric("accuracy", "accuracy", SHARE),
    Metric("exact_match", "exact match", SHARE),
    Metric("loss", "loss in nats per token", NON_NEGATIVE, is_loss=True),
    Metric("perplexity", "perplexity per token", NON_NEGATIVE, is_loss=True),
    Metric(
        "bits_per_byte",
        "bits per byte",
        NON_NEGATIVE,
        is_loss=True,
        baseline="bigram",
        about="On text, scores are bits per byte, and the training range is the one training "
        "length. The baseline is a bigram model, which predicts each token from the one before "
        "and is scored on the same tokens.",
        related=("bits_per_byte", "loss", "perplexity"),
        unused_keys=frozenset(FOR_GENERATED),
    ),
    Metric(
        "psnr",
        "PSNR in dB",
        NON_NEGATIVE,
        about="A field's score is PSNR in dB. At the training resolution it is of the training "
        "points, and at any other of points that training never saw. Chance is the score of "
        "predicting the mean everywhere.",
    ),
]
METRICS = {metric.name: metric for metric in _ROWS}


def metric_of(name: Any) -> Metric:
    """By its name or its words. One with no row is unbounded, and higher is better."""
    if not isinstance(name, str):  # The earliest runs.csv had no such column.
        return METRICS["accuracy"]
    return METRICS.get(name.replace(" ", "_")) or Metric(name, name.replace("_", " "))
