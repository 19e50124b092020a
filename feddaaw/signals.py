"""What a site tells the federation in one round. All of it is post-processing of DP releases."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from feddaaw.checks import check_number, check_whole, checked_centre
from feddaaw.errors import FeddaawError

# Noise takes an accuracy outside [0, 1]. Clamping there would bias its mean over many rounds.
ACCURACY_RANGE = (-1.0, 2.0)
# A group's size counts as known once it is this many standard deviations of its noise.
RESOLVED = 2.0
LEAST_DEVIATION = 1e-6
# A cohort's centre parts its records only about evenly, which moves a class's accuracy this much.
OFF_CENTRE = 0.08


@dataclass(frozen=True)
class Signal:
    """One round's signals. `accuracy` or `cosine` is None when it was not released.

    `deviation` is the accuracy's noise, which is fresh in each release. `doubt` is the error that
    repeats, as the same records are scored every time. `trained` says that the site scored the
    model it had just trained, not the one it received.

    The default rule's cosine comes with the deviation that noise alone would give it. The paper's
    cosine, between two sets of weights, has none. `centre` is the received model's mean output, and
    `plain` the share of its answers that were right when that was taken.
    """

    accuracy: float | None = None
    deviation: float = 0.0
    doubt: float = 0.0
    trained: bool = False
    cosine: float | None = None
    cosine_deviation: float | None = None
    centre: tuple[float, ...] = ()
    plain: float = 1.0
    round: int = 0

    def __post_init__(self) -> None:
        if self.accuracy is not None:
            check_number("a signal's accuracy", self.accuracy, *ACCURACY_RANGE)
        check_number("a signal's deviation", self.deviation, 0, 1)
        check_number("a signal's doubt", self.doubt, 0, 1)
        if not isinstance(self.trained, bool):
            raise FeddaawError("a signal must say whether it scores the trained model")
        if self.cosine is not None:
            check_number("a signal's cosine", self.cosine, -1, 1)
        if self.cosine_deviation is not None:
            check_number("a cosine's deviation", self.cosine_deviation, LEAST_DEVIATION, 1)
        object.__setattr__(self, "centre", checked_centre("a signal's centre", self.centre))
        check_number("a signal's plain accuracy", self.plain, 0, 1)
        check_whole("a signal's round", self.round)


def accuracy_from_counts(
    counts: np.ndarray, noise_std: float, chance: float
) -> tuple[float, float, float]:
    """(accuracy, deviation, doubt) from noised (right, wrong) counts, one row a group.

    Groups count equally, so "always no" scores `chance` on a rare outcome. A group that is absent,
    or too small to tell from noise, is taken to score `chance`, and the guess adds to the doubt.
    """
    leads, noises, samplings, known = _by_group(counts, noise_std, chance)
    deviation, sampling = (np.linalg.norm(each) / len(leads) for each in (noises, samplings))
    return _bounded(chance + leads.mean(), deviation, sampling, (1 - chance) * np.mean(1 - known))


def accuracy_at_centre(
    counts: np.ndarray, noise_std: float, chance: float, suspect: bool
) -> tuple[float, float, float]:
    """The same, for answers that were taken relative to the cohort's mean output.

    Such answers favour no class, so each class can count by its precision, and a small one need not
    be guessed at. But a sound site whose records all look alike to the model also fails in its main
    class. So that reading counts against a site only if it is `suspect` on other grounds.
    """
    leads, noises, samplings, known = _by_group(counts, noise_std, chance)
    shares = known**2 / (noises**2 + samplings**2 + OFF_CENTRE**2) + 1e-9
    shares /= shares.sum()
    # If nearly all records get one answer, the classes' accuracies part, and tell little.
    one_sided = shares @ (leads - shares @ leads) ** 2
    accuracy, deviation, doubt = accuracy_from_counts(counts, noise_std, chance)
    if not suspect and chance + shares @ leads < accuracy:
        return _bounded(accuracy, deviation, doubt, one_sided)
    noise, sampling = (np.linalg.norm(shares * each) for each in (noises, samplings))
    uneven = OFF_CENTRE * np.abs(shares - 1 / len(shares)).sum()
    return _bounded(chance + shares @ leads, noise, sampling, uneven, one_sided)


def _by_group(counts: np.ndarray, noise_std: float, chance: float) -> tuple[np.ndarray, ...]:
    """Each group's lead over chance, its two errors, and how far its size is known, up to 1."""
    right, wrong = np.asarray(counts, dtype=np.float64).T
    seen = np.maximum(right + wrong, 0)
    sizes = np.maximum(seen, max(1.0, RESOLVED * math.sqrt(2) * noise_std))
    return (
        ((1 - chance) * right - chance * wrong) / sizes,
        noise_std * math.hypot(chance, 1 - chance) / sizes,
        np.sqrt(chance * (1 - chance) * seen) / sizes,
        seen / sizes,
    )


def _bounded(accuracy: Any, deviation: Any, *doubts: Any) -> tuple[float, float, float]:
    doubt = min(1.0, math.hypot(*doubts))
    return float(np.clip(accuracy, *ACCURACY_RANGE)), float(deviation), doubt


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    """The cosine between two layers; 0 when either has no direction."""
    a, b = (np.asarray(layer, dtype=np.float64).ravel() for layer in (a, b))
    norms = math.sqrt(float(a @ a)) * math.sqrt(float(b @ b))
    if not 0 < norms < math.inf:
        return 0.0
    return min(1.0, max(-1.0, float(a @ b) / norms))
