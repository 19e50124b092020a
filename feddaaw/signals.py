"""What a site tells the federation in one round. All of it is post-processing of DP releases."""

import math
from dataclasses import dataclass

import numpy as np

from feddaaw.checks import check_count, check_number

# Noise takes an accuracy outside [0, 1]. Clamping there would bias its mean over many rounds.
ACCURACY_RANGE = (-1.0, 2.0)


@dataclass(frozen=True)
class Signal:
    """One round's signals. `accuracy` or `cosine` is None when it was not released."""

    round: int
    accuracy: float | None
    deviation: float
    cosine: float | None

    def __post_init__(self) -> None:
        check_count("a signal's round", self.round)
        check_number("a signal's deviation", self.deviation, 0)
        if self.accuracy is not None:
            check_number("a signal's accuracy", self.accuracy, *ACCURACY_RANGE)
        if self.cosine is not None:
            check_number("a signal's cosine", self.cosine, -1, 1)


def accuracy_from_counts(
    counts: np.ndarray, noise_std: float, expected_records: float
) -> tuple[float, float]:
    """Accuracy and its standard deviation from noised (right, wrong) counts, a row a group."""
    counts = np.asarray(counts, dtype=np.float64)
    totals = counts.sum(axis=1)
    held = np.maximum(totals, 0)
    scale = held + 4 * noise_std + 1
    share = held / scale
    if share.sum() == 0:
        return 0.5, 1.0
    margins = (counts[:, 0] - counts[:, 1]) / scale
    accuracy = 0.5 + 0.5 * margins.sum() / share.sum()
    deviation = noise_std * math.sqrt(0.5 * (scale**-2).sum()) / share.sum()
    return float(np.clip(accuracy, *ACCURACY_RANGE)), float(deviation)


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    """The cosine between two layers; 0 when either has no direction."""
    a, b = (np.asarray(layer, dtype=np.float64).ravel() for layer in (a, b))
    norms = math.sqrt(float(a @ a)) * math.sqrt(float(b @ b))
    if not 0 < norms < math.inf:
        return 0.0
    return min(1.0, max(-1.0, float(a @ b) / norms))
