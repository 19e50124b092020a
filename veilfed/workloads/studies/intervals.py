"""Intervals for the privacy noise, whose distribution is known exactly.

`CellNoise` says where the sites' true figure lies. `proportion` also covers the chance of which
records the sites happen to hold.
"""

import math
from statistics import NormalDist
from typing import TypedDict

import numpy as np

CONFIDENCE = 0.95
REDRAWS = 2000
# A ratio is withheld when its denominator is within this many deviations of zero.
LEAST_DEVIATIONS = 3
# Without noise, a count is still off by fixed-point rounding.
LEAST_COUNT = 0.05

_TAIL = (1 - CONFIDENCE) / 2
# Standard errors from an estimate to each end of its interval.
ERRORS_TO_AN_END = NormalDist().inv_cdf(1 - _TAIL)


class Interval(TypedDict):
    value: float
    low: float
    high: float


class CellNoise:
    """Independent Gaussian noise of one standard deviation in every cell."""

    def __init__(self, deviation: float) -> None:
        self.deviation = deviation
        # These draws hide nothing. A fixed seed gives the same intervals on every reading.
        self._generator = np.random.default_rng(0)

    def summed(self, cells: int) -> "CellNoise":
        """The noise in a sum of so many cells."""
        return CellNoise(self.deviation * cells**0.5)

    def count(self, noised: float) -> Interval:
        return around(noised, self.deviation, least=0)

    def redraw(self, noised: np.ndarray) -> np.ndarray:
        """The table as it was released, then many true tables that could lie behind it."""
        offsets = self._generator.normal(0, self.deviation, (1 + REDRAWS, *noised.shape))
        offsets[0] = 0
        return noised + offsets


def is_clear(count: np.ndarray) -> np.ndarray:
    """Whether a redrawn count stands clear of zero."""
    return count[0] > np.maximum(LEAST_DEVIATIONS * count[1:].std(axis=0), LEAST_COUNT)


def estimate(redrawn: np.ndarray, least: float, most: float) -> Interval:
    """From a figure computed on each redrawn table, and the range that it must lie in."""
    low, high = np.quantile(redrawn[1:], [_TAIL, 1 - _TAIL])
    return _within(redrawn[0], low, high, least, most)


def ratio(
    amount: np.ndarray, count: np.ndarray, least: float = 0.0, most: float = 1.0
) -> Interval | None:
    if not is_clear(count):
        return None
    return estimate(amount / np.maximum(count, LEAST_COUNT), least, most)


def rate(part: np.ndarray, count: np.ndarray) -> Interval | None:
    """Noise can carry a whole interval past 0 or 1, and that end would then look exact."""
    beyond = part[0] - np.clip(part[0], 0, max(count[0], 0))
    return ratio(part - beyond, count)


def around(
    value: float, error: float, least: float = -math.inf, most: float = math.inf
) -> Interval:
    """For an estimate that is normal, with this standard error."""
    margin = ERRORS_TO_AN_END * error
    return _within(value, value - margin, value + margin, least, most)


def stands_clear(count: float, deviation: float) -> bool:
    """Whether a noised count is large enough to divide by."""
    return count > max((LEAST_DEVIATIONS + 1) * deviation, LEAST_COUNT)


def proportion(
    part: float, rest: float, noises: tuple[float, float], design_effect: float = 1.0
) -> Interval | None:
    """Of `part` in `part + rest`, whose noises have these variances: Wilson's interval, widened.

    It holds each p for which (1 - p) part - p rest is near enough to 0, which is a quadratic in p.
    """
    total, squared = part + rest, ERRORS_TO_AN_END**2
    if not stands_clear(total, math.sqrt(sum(noises))):
        return None
    # Noise can take a count far below 0. Its interval must still reach into the possible range.
    part = min(max(part, -math.sqrt(noises[0])), total + math.sqrt(noises[1]))
    sampling = design_effect * total
    a = total**2 + squared * (sampling - sum(noises))
    b = part * total + squared * (sampling / 2 - noises[0])
    c = part**2 - squared * noises[0]
    root = math.sqrt(max(b * b - a * c, 0))
    return _within(part / total, (b - root) / a, (b + root) / a, 0, 1)


def chi_square_tail(statistic: float, degrees: int) -> float:
    """The p-value, from the finite series for whole degrees, since scipy is slow to import."""
    if statistic <= 0 or degrees < 1:
        return 1.0
    half = statistic / 2
    powers = (degrees / 2 - step for step in range(1, degrees // 2 + 1))
    terms = (math.exp(power * math.log(half) - half - math.lgamma(power + 1)) for power in powers)
    return min(math.fsum(terms) + degrees % 2 * math.erfc(math.sqrt(half)), 1.0)


def _within(value: float, low: float, high: float, least: float, most: float) -> Interval:
    value, low, high = (float(min(max(each, least), most)) for each in (value, low, high))
    return {"value": value, "low": low, "high": high}
