"""What a site tells the federation in one round. All of it is post-processing of DP releases."""

import math
from dataclasses import dataclass

import numpy as np

from feddaaw.checks import check_number
from feddaaw.errors import FeddaawError

# Noise takes an accuracy outside [0, 1]. Clamping there would bias its mean over many rounds.
ACCURACY_RANGE = (-1.0, 2.0)
# A group's size counts as known once it is this many standard deviations of its noise.
RESOLVED = 2.0


@dataclass(frozen=True)
class Signal:
    """One round's signals. `accuracy` or `cosine` is None when it was not released.

    `deviation` is the accuracy's noise, which is fresh in each release. `doubt` is the error that
    repeats, as the same few records are scored every time. `trained` says that the site scored the
    model it had just trained, not the one it received.
    """

    accuracy: float | None = None
    deviation: float = 0.0
    doubt: float = 0.0
    trained: bool = False
    cosine: float | None = None

    def __post_init__(self) -> None:
        if self.accuracy is not None:
            check_number("a signal's accuracy", self.accuracy, *ACCURACY_RANGE)
        check_number("a signal's deviation", self.deviation, 0, 1)
        check_number("a signal's doubt", self.doubt, 0, 1)
        if not isinstance(self.trained, bool):
            raise FeddaawError("a signal must say whether it scores the trained model")
        if self.cosine is not None:
            check_number("a signal's cosine", self.cosine, -1, 1)


def accuracy_from_counts(
    counts: np.ndarray, noise_std: float, chance: float
) -> tuple[float, float, float]:
    """(accuracy, deviation, doubt) from noised (right, wrong) counts, one row a group.

    Groups count equally, so "always no" scores `chance` on a rare outcome. A group that is absent,
    or too small to tell from noise, is taken to score `chance`, and the guess adds to the doubt.
    """
    right, wrong = np.asarray(counts, dtype=np.float64).T
    seen = np.maximum(right + wrong, 0)
    sizes = np.maximum(seen, max(1.0, RESOLVED * math.sqrt(2) * noise_std))
    accuracy = chance + np.mean(((1 - chance) * right - chance * wrong) / sizes)
    deviation = noise_std * math.hypot(chance, 1 - chance) * np.linalg.norm(1 / sizes) / len(sizes)
    sampling = math.sqrt(chance * (1 - chance) * np.sum(seen / sizes**2)) / len(sizes)
    guessed = (1 - chance) * np.mean(1 - seen / sizes)
    doubt = min(1.0, math.hypot(sampling, guessed))
    return float(np.clip(accuracy, *ACCURACY_RANGE)), float(deviation), doubt


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    """The cosine between two layers; 0 when either has no direction."""
    a, b = (np.asarray(layer, dtype=np.float64).ravel() for layer in (a, b))
    norms = math.sqrt(float(a @ a)) * math.sqrt(float(b @ b))
    if not 0 < norms < math.inf:
        return 0.0
    return min(1.0, max(-1.0, float(a @ b) / norms))
