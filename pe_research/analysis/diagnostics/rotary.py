"""Measures of the channels of queries and keys, and of the pairs in which they are rotated.

`pair_of` gives the number of each channel's pair, from the highest frequency: [0, 0, 1, 1] if
neighbours are rotated together, and [0, 1, 0, 1] if halves are.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import stats

from pe_research.analysis.diagnostics.arrays import mean_by, ratio

Vectors = Float[np.ndarray, "N T H D"]
PairOf = Int[np.ndarray, "*H D"]

MASSIVE = 5.0


class Pairs(NamedTuple):
    pair_of: Int[np.ndarray, "H D"]
    frequency: Float[np.ndarray, "H F"]  # In radians a position. 0 for channels not rotated.


def find_pairs(
    rotated: Float[np.ndarray, "D T H D"], coords: Float[np.ndarray, "T A"]
) -> Pairs | None:
    """From what an encoding makes of each unit vector at some places, if it rotates any pairs."""
    width, _, heads, _ = rotated.shape
    steps = coords[:, None] - coords
    neighbours = [np.nonzero((steps == step).all(-1)) for step in np.eye(coords.shape[1])]
    found = Pairs(np.zeros((heads, width), int), np.zeros((heads, (width + 1) // 2)))
    for head in range(heads):
        mixes = (rotated[:, :, head] != 0).any(1) & ~np.eye(width, dtype=bool)
        if (mixes.sum(1) > 1).any() or (mixes != mixes.T).any():
            return None
        pairs, frequencies = list(np.argwhere(np.triu(mixes))), []
        for a, b in pairs:
            z = rotated[a, :, head, a] + 1j * rotated[a, :, head, b].astype(float)
            angles = [np.abs(np.angle(z[i] * z[j].conj())).mean() for i, j in neighbours if len(i)]
            frequencies.append(np.linalg.norm(angles))
        order = np.argsort(-np.array(frequencies), kind="stable")
        channels = [*(c for n in order for c in pairs[n]), *np.flatnonzero(~mixes.any(1))]
        found.pair_of[head, channels] = np.arange(width) // 2
        found.frequency[head, : len(frequencies)] = np.array(frequencies)[order]
    return found if found.frequency.any() else None


def frequency_usage(vectors: Vectors, pair_of: PairOf) -> Float[np.ndarray, "H F"]:
    """The mean norm of each pair (Barbero et al. 2024). Rotation does not change it."""
    squares = np.einsum("nthd,hdf->nthf", vectors**2, _members(pair_of, vectors), optimize=True)
    return np.sqrt(squares).mean((0, 1), dtype=float)


class Massive(NamedTuple):
    size: Float[np.ndarray, "H D"]  # A channel's norm over the sequence, over its head's mean.
    massive: Bool[np.ndarray, "H D"]


def massive_values(vectors: Vectors) -> Massive:
    """The channels that are more than 5 times as large as their head's mean (Jin et al. 2025)."""
    norms = np.linalg.norm(vectors, axis=1).mean(0, dtype=float)
    size = ratio(norms, norms.mean(-1, keepdims=True))
    return Massive(size, size > MASSIVE)


def contributions(
    q: Float[np.ndarray, "Q H D"], k: Float[np.ndarray, "K H D"], pair_of: PairOf
) -> Float[np.ndarray, "H F Q K"]:
    """Each pair's part of the product of rotated queries and keys."""
    parts = np.einsum("qhd,hdf->hfqd", q, _members(pair_of, q))
    return parts @ k.transpose(1, 2, 0)[:, None]


class Heads(NamedTuple):
    distance: Float[np.ndarray, "U"]
    dominant: Float[np.ndarray, "H U"]  # The mean number of the pair that adds most.
    score: Float[np.ndarray, "H"]  # Spearman's correlation of the two, or 0 if one is constant.


def positional_heads(
    q: Vectors, k: Vectors, pair_of: PairOf, distance: Float[np.ndarray, "Q K"]
) -> Heads:
    """Whether low frequencies serve longer distances (Hong et al. 2024). NaN leaves a key out."""
    best = np.stack([contributions(*one, pair_of).argmax(1) for one in zip(q, k, strict=True)])
    apart, dominant = mean_by(best, distance[..., None])
    scores = [stats.spearmanr(apart[:, 0], row)[0] if np.ptp(row) else 0.0 for row in dominant]
    return Heads(apart[:, 0], dominant, np.array(scores))


def _members(pair_of: PairOf, vectors: np.ndarray) -> Float[np.ndarray, "H D F"]:
    pair_of = np.broadcast_to(pair_of, vectors.shape[-2:])
    return (pair_of[..., None] == np.arange(pair_of.max() + 1)).astype(np.float32)
