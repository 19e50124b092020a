"""From an attacker's mistakes to lower bounds on epsilon."""

import math
from dataclasses import dataclass

from dp_accounting import get_epsilon_gaussian
from scipy.special import betaincinv, ndtri

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Guesses:
    members: int
    missed: int
    outsiders: int
    accused: int


def highest_rate(count: int, trials: int) -> float:
    """Clopper and Pearson's upper limit. Two such limits hold together at `CONFIDENCE`."""
    if count == trials:
        return 1.0
    return float(betaincinv(count + 1, trials - count, (1 + CONFIDENCE) / 2))


def _error_rates(guesses: Guesses) -> tuple[float, float]:
    return (
        highest_rate(guesses.missed, guesses.members),
        highest_rate(guesses.accused, guesses.outsiders),
    )


def gaussian_bound(guesses: Guesses, delta: float) -> float:
    """Assumes that the two errors trade off as between two Gaussians (Nasr et al., 2023).

    One point of that curve then gives their distance, and so epsilon at any delta. The conversion
    is `dp_accounting`'s, so that a fault in our accountant cannot cancel out.
    """
    distance = -sum(float(ndtri(rate)) for rate in _error_rates(guesses))
    return float(get_epsilon_gaussian(1 / distance, delta)) if distance > 0 else 0.0


def plain_bound(guesses: Guesses, delta: float) -> float:
    """From the definition of (epsilon, delta)-DP alone, and so much lower."""
    rarer, commoner = sorted(_error_rates(guesses))
    return math.log(max((1 - delta - commoner) / rarer, 1.0))
