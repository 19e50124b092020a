"""Intervals for the privacy noise, whose distribution is known exactly.

They say where the sites' true figure lies. They do not cover the chance of which records the
sites happen to hold.
"""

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
        margin = NormalDist().inv_cdf(1 - _TAIL) * self.deviation
        return _within(noised, noised - margin, noised + margin, 0, np.inf)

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


def _within(value: float, low: float, high: float, least: float, most: float) -> Interval:
    value, low, high = np.clip([value, low, high], least, most).tolist()
    return {"value": value, "low": low, "high": high}
