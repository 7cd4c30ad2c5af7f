"""Whether the gaps between runs and their own reruns can be the drift of rounding.

On another machine, rounding grows in training until a run may be as far from its record as another
seed is. So the size of a gap proves little, but its pattern can: drift moves all of a run's scores,
and each by another amount.
"""

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float

from pe_research.analysis.luck import STRIKING
from pe_research.analysis.metrics import METRICS, metric_of

_ROUNDED = 1e-4  # A record may keep four decimal places.
_LEAST_RATIO = 0.02  # Of logarithms.
_STEADY, _FALSE_ALARM = 1000, 1e-4
_FEW_SHARES = 6  # Shares are counts of examples, so a few gaps may be equal by luck.
_BASELINES = [f"{metric.baseline}_{name}" for name, metric in METRICS.items()]

Scores = Float[np.ndarray, "places runs"]


def unexplained(
    recorded: pd.DataFrame, rerun: pd.DataFrame, negligible: Float[np.ndarray, " places"]
) -> tuple[int, str] | None:
    """A place whose gap is not drift, and why. The frames have a column for each run of both."""
    if recorded.empty:
        return None
    old, new = recorded.to_numpy(float), rerun.to_numpy(float)
    metrics, steps = (recorded.index.get_level_values(name) for name in ("metric", "step"))
    is_share = np.array([metric_of(name).is_share for name in metrics])[:, None]
    excess = np.abs(new - old) / np.where(is_share, 1, 1 + np.minimum(abs(old), abs(new)))
    excess = np.nan_to_num(excess / negligible[:, None])
    for name in metrics.unique():
        at = metrics == name
        if _is_steady(old[at], new[at], metric_of(name).is_share, negligible[at].max()):
            return int((excess.mean(1) * at).argmax()), f"every {name} moved alike in the same runs"
        if not metric_of(name).is_share and any(map(_is_scaled, old[at].T, new[at].T)):
            return int((excess.max(1) * at).argmax()), f"every {name} of one run moved by a factor"
    # Scores at the end of their range, and baselines, repeat whatever the weights are.
    tells = (abs(old) > 0.01) & (abs(old) < np.where(is_share, 0.99, 1e6))
    tells &= ~metrics.isin(_BASELINES)[:, None]
    repeats = tells & (np.abs(new - old) <= _ROUNDED)
    for step in steps.unique():  # Drift may begin late.
        at = (steps == step)[:, None]
        # Equal losses show equal weights. Equal shares might be of models that predict a constant.
        for evidence, bar in [(at & ~is_share, 1), (at, STRIKING)]:
            same, told = repeats & evidence, tells & evidence
            distinct = np.array([len(set(o[s])) for o, s in zip(old.T, same.T, strict=True)])
            gaps = excess * at * ((distinct >= 3) & (2 * same.sum(0) >= told.sum(0)))
            if gaps.max() > bar:
                return int(gaps.max(1).argmax()), "the same run repeats its other scores exactly"
    return None


def _is_steady(old: Scores, new: Scores, is_share: bool, negligible: float) -> bool:
    """Whether one metric was shifted or scaled by a constant. Fewer runs must fit it better."""
    runs = old.shape[1]
    steady = np.fmin(-scipy.special.stdtrit(runs - 1, _FALSE_ALARM) / runs**0.5, _STEADY)
    known = np.isfinite(old - new) & (np.maximum(abs(old), abs(new)) < 1e6)
    scales = [((new - old)[known], negligible)]
    if not is_share:
        known &= (np.minimum(old, new) > 0) & (np.maximum(old, new) > 2 * _ROUNDED)
        scales.append((np.log(new[known] / old[known]), _LEAST_RATIO))
    return any(
        abs(gaps.mean()) > max(least, steady * gaps.std(ddof=1))
        for gaps, least in scales
        if len(gaps) >= (_FEW_SHARES if is_share else 2)
    )


def _is_scaled(old: Float[np.ndarray, " places"], new: Float[np.ndarray, " places"]) -> bool:
    """Of one run among others, for which a shift proves nothing: it may have left a plateau."""
    known = (np.minimum(old, new) > 0) & (np.maximum(old, new) < 1e6)
    gaps = np.log(new[known] / old[known])
    least = STRIKING * _LEAST_RATIO
    return len(gaps) > 2 and abs(gaps.mean()) > max(least, _STEADY * gaps.std(ddof=1))
