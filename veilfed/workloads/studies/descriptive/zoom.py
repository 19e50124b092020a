"""Finds where a column's values lie within a loose public range, from small noised histograms.

Each histogram is matched against a family of skewed bell curves, which tells far more than single
bins do. Positions are places from 0 to 1 on the column's own scale.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np

from veilfed.workloads.studies.intervals import LEAST_COUNT

BINS = 32
# Below the view, its bins, above it, and missing.
CELLS = BINS + 3
# In deviations of the noise: a curve that is seen at all, and a bin or a total that is not empty.
SEEN, FILLED_BIN, FILLED_TOTAL = 5.0, 3.5, 2.5
# Curves whose squared misfit is within this of the best one's could also be the truth.
PLAUSIBLE = 4.0
# Real columns have outliers that their body does not foretell. Limits take a curve's skew to be
# this much greater on each side, and a view a little greater.
HEAVIER_FOR_LIMITS, HEAVIER = 0.35, 0.1
# With more than this share beyond a curve's body, its tails are no guide, and limits stretch.
BODY_SCORE, BEYOND_BODY, STRETCH = 2.3, 0.02, 2.5
# A view that shrinks by this factor is worth another look.
WORTH_ZOOMING = 2.5
LEAST_VIEW_BINS, LEAST_WIDTH = 3, 1e-6
# A curve describes a column if its view holds this share of the values.
BULK = 0.9
# So large a share in one bin, such as of zeros, says nothing of how far the other values go.
SPIKE = 0.75


@dataclass(frozen=True)
class Whereabouts:
    """`limits` hold all values, as far as the sums can tell, and `view` holds the bulk of them."""

    limits: tuple[float, float] = (0.0, 1.0)
    view: tuple[float, float] = (0.0, 1.0)
    # The median, scale and skew of the curve that fits, if one does.
    curve: tuple[float, float, float] | None = None
    settled: bool = False
    has_spike: bool = False

    def cells(self, places: np.ndarray) -> np.ndarray:
        """Each value's cell in the histogram of the view."""
        low, high = self.view
        inside = 1 + np.minimum((places - low) / (high - low) * BINS, BINS - 1)
        cells = np.where(places < low, 0, np.where(places > high, BINS + 1, inside))
        return np.where(np.isnan(places), BINS + 2, cells).astype(np.int64)

    def cuts(self, shares: np.ndarray) -> np.ndarray:
        """Places below which about these shares of the values lie. With no curve, even steps."""
        if self.curve is None:
            return self.view[0] + shares * (self.view[1] - self.view[0])
        scores = np.array([NormalDist().inv_cdf(share) for share in shares])
        return _position(scores, *self.curve).clip(*self.limits)

    def after(
        self, cells: np.ndarray, total: float, noise: float, negligible: float
    ) -> "Whereabouts":
        """From the noised `cells` and count of all rows. So many values may be cut off."""
        bins, present = cells[1 : BINS + 1], total - cells[-1]
        curves, shapes = _family()
        matches = shapes @ bins.astype(np.float32)
        best = int(matches.argmax())
        if matches[best] <= max(SEEN * noise, LEAST_COUNT):
            return replace(self, settled=True)
        plausible = curves[:, matches.clip(0) ** 2 >= matches[best] ** 2 - PLAUSIBLE * noise**2]
        far = -NormalDist().inv_cdf(min(max(negligible, 0.3) / max(present, 1), 0.0015))
        low, high = _widened(
            *_reach(plausible, far, HEAVIER_FOR_LIMITS), cells, noise, curves[0, best]
        )
        median, scale, skew = curves[:, best].tolist()
        body = _reach(curves[:, [best]], BODY_SCORE)
        if _count_outside(cells, present, noise, *body, margin=-1.5) > BEYOND_BODY * present:
            low, high = (median + STRETCH * (end - median) for end in (low, high))
        limits = self._places(low, high, self.limits)
        if _count_outside(cells, present, noise, low, high, margin=-FILLED_TOTAL) > LEAST_COUNT:
            limits = self.limits

        (low, high), (first, last) = _reach(curves[:, [best]], far), _reach(plausible, BODY_SCORE)
        spare = max(LEAST_VIEW_BINS - (high - low), 0) / 2
        low, high = min(low - spare, first), max(high + spare, last)
        view = self._places(low, high, limits)
        start, width = self.view[0], (self.view[1] - self.view[0]) / BINS
        curve: tuple[float, float, float] | None = start + median * width, scale * width, skew
        if _count_outside(cells, present, noise, low, high, margin=-2) > (1 - BULK) * present:
            view, curve = limits, None
        shrunk = LEAST_WIDTH < view[1] - view[0] < BINS * width / WORTH_ZOOMING
        return Whereabouts(limits, view, curve, not shrunk, bool(bins.max() > SPIKE * present))

    def _places(self, low: float, high: float, within: tuple[float, float]) -> tuple[float, float]:
        """From positions that are counted in the view's bins."""
        start, width = self.view[0], (self.view[1] - self.view[0]) / BINS
        low, high = max(start + low * width, within[0]), min(start + high * width, within[1])
        return (low, high) if high - low > LEAST_WIDTH / BINS else within


def _position(score: np.ndarray | float, median: Any, scale: Any, skew: Any) -> np.ndarray:
    """Tukey's g family: the normal curve at a skew of 0, and otherwise a shifted log-normal."""
    skew = np.where(np.abs(skew) < 1e-6, 1e-6, skew)
    return median + scale * np.expm1(skew * score) / skew


def _reach(curves: np.ndarray, score: float, heavier: float = HEAVIER) -> tuple[float, float]:
    """How far any of the curves goes, at this normal score. No tail is taken to be a short one."""
    medians, scales, skews = curves
    low = _position(-score, medians, scales, np.minimum(skews, 0.25) - heavier)
    high = _position(score, medians, scales, np.maximum(skews, -0.25) + heavier)
    return float(low.min()), float(high.max())


def _widened(
    low: float, high: float, cells: np.ndarray, noise: float, median: float
) -> tuple[float, float]:
    """Takes in every bin that is clearly filled, and half as much again."""
    filled = cells[:-1] > max(FILLED_BIN * noise, LEAST_COUNT / 5)
    inside = np.flatnonzero(filled[1:-1])
    if len(inside):
        first, last = inside[0], inside[-1] + 1
        low = min(low, first - max(median - first, 0) / 2)
        high = max(high, last + max(last - median, 0) / 2)
    return -math.inf if filled[0] else low, math.inf if filled[-1] else high


def _count_outside(
    cells: np.ndarray, present: float, noise: float, low: float, high: float, margin: float
) -> float:
    """The values in cells that lie wholly outside, plus `margin` deviations of that figure."""
    starts = np.arange(-1, BINS + 1)
    outside = (starts + 1 <= low) | (starts >= high)
    cells_out, cells_in = int(outside.sum()), int((~outside).sum()) + 2
    if cells_out <= cells_in:
        return cells[:-1][outside].sum() + margin * noise * cells_out**0.5
    return present - cells[:-1][~outside].sum() + margin * noise * cells_in**0.5


@cache
def _family() -> tuple[np.ndarray, np.ndarray]:
    """Each curve's median, scale and skew, in bins, and its histogram scaled to a length of 1."""
    skews = [-1.3, -1, -0.75, -0.5, -0.25, 1e-6, 0.25, 0.5, 0.75, 1, 1.3]
    grid = np.meshgrid(np.arange(0.25, BINS, 0.5), np.geomspace(0.12, BINS / 2, 28), skews)
    curves = np.stack([axis.ravel() for axis in grid])
    median, scale, skew = curves[:, :, None]
    stretched = skew * (np.arange(BINS + 1) - median) / scale
    scores = np.log1p(stretched.clip(-1 + 1e-12)) / skew
    scores = scores.clip(-8, 8)
    # The normal distribution function to three decimals, which numpy lacks.
    below = np.tanh(0.7979 * scores * (1 + 0.044715 * scores * scores))
    shapes = np.diff(below, axis=1)
    return curves, (shapes / np.linalg.norm(shapes, axis=1, keepdims=True)).astype(np.float32)
