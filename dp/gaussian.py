"""The exact epsilon of releases over all the records. It needs no scipy, which is slow to load."""

import math
from statistics import NormalDist

_PRECISION = 1e-13
# From here on, erfc is near the end of float64's range, and its asymptotic series is exact.
_LARGE = 25.0


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Of one Gaussian release with sensitivity `mu` times the noise."""
    too_little, enough = max(-mu / 2, -10), 1 - NormalDist().inv_cdf(delta)
    if _delta_at(mu, too_little) <= delta:
        return 0.0
    while enough - too_little > _PRECISION:
        middle = (too_little + enough) / 2
        is_short = _delta_at(mu, middle) > delta
        too_little, enough = (middle, enough) if is_short else (too_little, middle)
    return mu * (enough + 1e-12 + mu / 2)


def gaussian_delta(mu: float, epsilon: float) -> float:
    """The same release's privacy curve, which is symmetric in the sign of epsilon."""
    delta = max(_delta_at(mu, abs(epsilon) / mu - mu / 2), 0)
    return delta if epsilon >= 0 else math.exp(epsilon) * delta - math.expm1(epsilon)


def _delta_at(mu: float, z: float) -> float:
    """Balle and Wang (ICML 2018), Theorem 8, as a function of z = epsilon / mu - mu / 2."""
    lower = math.exp(-z * z / 2) * _scaled_erfc((z + mu) / math.sqrt(2))
    return (math.erfc(z / math.sqrt(2)) - lower) / 2


def _scaled_erfc(x: float) -> float:
    """exp(x^2) erfc(x), for x from 0 up."""
    if x < _LARGE:
        return math.exp(x * x) * math.erfc(x)
    term = total = 1.0
    for order in range(1, 9):
        term *= -(2 * order - 1) / (2 * x * x)
        total += term
    return total / (x * math.sqrt(math.pi))
