"""Whether two sets of seeds lie further apart than luck explains, over many points at once.

A t test alone is fooled by seeds that either solve a task or stay at chance: a few can split by
side and show no spread. So a gap must also exceed what the seeds of other configurations show.
"""

import collections
import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
import scipy
from jaxtyping import Float

AGREES, UNCLEAR, DIFFERS = "agrees", "unclear", "differs"
FALSE_ALARMS = 0.05  # For a whole file, were scores normal: half for points, half for means.
STRIKING = 5  # Standard errors, and negligible gaps, beyond which nothing is called agreement.
_TOO_MANY = 0.01  # Splits are not put down to luck once so many are this unlikely.

# The two widest ranges of seeds at a place, on one task or on any (None), and whose they are.
_Widest = dict[tuple[str | None, Hashable], list[tuple[float, int]]]


@dataclasses.dataclass
class Samples:
    """One configuration's seeds, twice. NaN marks a score that a seed lacks."""

    recorded: Float[np.ndarray, "seeds places"]
    rerun: Float[np.ndarray, "other_seeds places"]
    negligible: Float[np.ndarray, " places"]  # A gap this small never counts.
    is_mean: Sequence[bool]  # Of a curve, rather than a point on one.
    places: Sequence[Hashable]  # Equal where other configurations had the same test.
    task: str
    same_seeds: bool

    @property
    def split_chance(self) -> float:
        """The most often that seeds with two modes put one side in each."""
        n, m, share = len(self.recorded), len(self.rerun), np.linspace(0, 1, 21)
        return (share**n * (1 - share) ** m + share**m * (1 - share) ** n).max()


@dataclasses.dataclass
class Verdict:
    word: str
    place: int  # Where the gap is largest for what is allowed.
    allowed: float
    reason: str = ""
    may_be_split: bool = False  # The t test fails, but other seeds lie as far apart.


def verdicts(every: Sequence[Samples]) -> list[Verdict]:
    """A two-sample t test at each place, with Bonferroni's correction, which allows correlation.

    The mean of a curve is a test of its own, as there are fewer of those to correct for.
    """
    tests = collections.Counter(is_mean for samples in every for is_mean in samples.is_mean)
    widest, found = _widest(every), []
    for number, samples in enumerate(every):
        others = np.zeros(len(samples.places))
        if samples.split_chance > FALSE_ALARMS / len(every):
            # Three runs or more that are repeated seed for seed are the least likely to split.
            scope = samples.task if samples.same_seeds and len(samples.rerun) > 2 else None
            spans = [[s for s, who in widest[scope, at] if who != number] for at in samples.places]
            others = np.array([max(each, default=0) for each in spans])
        tails = FALSE_ALARMS / 4 / np.array([tests[is_mean] for is_mean in samples.is_mean])
        found.append(_verdict(samples, tails, others))
    failed = [verdict for verdict in found if verdict.may_be_split or verdict.word == DIFFERS]
    split_chance = sum(samples.split_chance / len(every) for samples in every)
    if failed and scipy.special.bdtrc(len(failed) - 1, len(every), split_chance) < _TOO_MANY:
        for verdict in failed:
            verdict.word, verdict.reason = DIFFERS, ""
    return found


def _verdict(
    samples: Samples, tails: Float[np.ndarray, " places"], others: Float[np.ndarray, " places"]
) -> Verdict:
    old, new = samples.recorded, samples.rerun
    n, m = np.isfinite(old).sum(axis=0), np.isfinite(new).sum(axis=0)
    gap, freedom = np.abs(np.nanmean(old, 0) - np.nanmean(new, 0)), np.maximum(n + m - 2, 1)
    error = np.sqrt((n * np.nanvar(old, 0) + m * np.nanvar(new, 0)) / freedom * (1 / n + 1 / m))
    allowed = np.maximum(-scipy.special.stdtrit(freedom, tails) * error, samples.negligible)
    # One seed a side shows no spread, but a run should not lie far from its own record.
    is_far = samples.same_seeds & (gap > STRIKING * samples.negligible)
    fails = (gap > allowed) & ((n + m > 2) | is_far)
    striking = np.maximum(STRIKING * np.maximum(error, samples.negligible), others)
    is_sure, is_odd = fails & (gap > others), gap > np.minimum(allowed, striking)
    at = int(np.lexsort((gap / allowed, is_odd, fails, is_sure))[-1])
    if is_sure[at] or not is_odd[at]:
        return Verdict(DIFFERS if is_sure[at] else AGREES, at, allowed[at])
    reason = "seeds of other runs lie as far apart" if fails[at] else "too few seeds to tell"
    return Verdict(UNCLEAR, at, allowed[at], reason, fails[at])


def _widest(every: Sequence[Samples]) -> _Widest:
    widest: _Widest = collections.defaultdict(list)
    for number, samples in enumerate(every):
        ranges = [np.nanmax(s, 0) - np.nanmin(s, 0) for s in (samples.recorded, samples.rerun)]
        for place, span in zip(samples.places, np.max(ranges, axis=0).tolist(), strict=True):
            for key in [(samples.task, place), (None, place)]:
                widest[key] = sorted([*widest[key], (span, number)])[-2:]
    return widest
