"""Single neurons and channels that track position."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from pe_research.analysis.diagnostics.arrays import ratio

OUTLIER = 5.0
INFORMATIVE = 0.05  # In nats.


def positional_neurons(neurons: Float[np.ndarray, "N T D"]) -> pd.DataFrame:
    """A row for each: how often it fires, and the nats of `information` that gives on position."""

    def entropy(p: np.ndarray) -> np.ndarray:
        return special.entr(p) + special.entr(1 - p)

    count, places, _ = neurons.shape
    by_place = (neurons > 0).mean(0)
    rate = by_place.mean(0)
    by_chance = (places - 1) / (2 * count * places)  # Miller and Madow's term for a small sample.
    information = np.maximum(entropy(rate) - entropy(by_place).mean(0) - by_chance, 0)
    return pd.DataFrame({"fires": rate, "information": information}).rename_axis("neuron")


def positional_channels(
    states: Float[np.ndarray, "N T D"], coords: Float[np.ndarray, "T A"] | None = None
) -> pd.DataFrame:
    """A row for each channel.

    `explained` is the share of its variance that position explains, less what chance would.
    `size` is its root mean square over the median channel's, and `outlier` whether that passes 5.
    `monotone` is whether a cubic along some axis is monotone and holds most of what is explained.
    """
    count, places, _ = states.shape
    coords = np.arange(places) if coords is None else coords
    curves = states.mean(0, dtype=float)
    within = states.var(0, dtype=float, ddof=1).mean(0)
    between = np.maximum(curves.var(0) - within / count * (1 - 1 / places), 0)
    explained = np.nan_to_num(ratio(between, between + within))
    size = np.sqrt((states**2).mean((0, 1), dtype=float))
    size = ratio(size, np.median(size))
    along = [_is_monotone(axis, curves) for axis in coords.reshape(places, -1).T]
    columns = {"explained": explained, "size": size, "outlier": size > OUTLIER}
    # Chance puts about 1/N of the variance into the curve, and may well tilt it.
    columns["monotone"] = np.any(along, 0) & (explained > 5 / count)
    return pd.DataFrame(columns).rename_axis("channel")


def _is_monotone(axis: Float[np.ndarray, "T"], curves: Float[np.ndarray, "T D"]) -> np.ndarray:
    order = np.argsort(axis)
    powers = np.vander((axis[order] - axis.mean()) / max(np.ptp(axis), 1), 4)
    fitted = powers @ np.linalg.lstsq(powers, curves[order])[0]
    steps = np.diff(fitted, axis=0)[np.diff(axis[order]) > 0]
    is_monotone = (steps >= 0).all(0) | (steps <= 0).all(0)
    return is_monotone & (fitted.var(0) > curves.var(0) / 2)
