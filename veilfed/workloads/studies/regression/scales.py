"""Where each variable lies and how widely, from histograms that close in on it.

A mean and a variance would drown in the noise of a loose range. A histogram shows the few bins
that hold the records, and the next one looks only at those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.workloads.studies.study import Query, Sum

BINS = 24
MOST_QUERIES = 5
# A deviation of fewer bins than this is too small to be seen.
LEAST_BINS = 0.85
# The next histogram covers this many bins of the last.
CLOSER_BINS = 5
# A bin that is this many deviations of the noise off the best bell curve is taken as it is.
CLEAR = 4.0


@dataclass(frozen=True)
class Variable:
    """A number from `low` to `high`, or a position among `levels`. NaN is a missing value."""

    name: str
    read: Callable[[Records], np.ndarray]
    low: float = 0.0
    high: float = 1.0
    levels: Sequence[str] = ()

    @property
    def made_up_deviation(self) -> float:
        return (self.high - self.low) / 10

    def made_up(self, rows: int, random: np.random.Generator) -> np.ndarray:
        """Levels in equal shares, or a bell curve in the middle of the range."""
        if self.levels:
            return random.integers(len(self.levels), size=rows).astype(np.float64)
        return random.normal((self.low + self.high) / 2, self.made_up_deviation, rows)


@dataclass(frozen=True)
class ColumnScale:
    """`shares` of the records lie in the bins from `low` to `high`, or in a variable's levels."""

    low: float
    high: float
    shares: np.ndarray

    @property
    def mean(self) -> float:
        return self.low + float(self.shares @ (np.arange(BINS) + 0.5)) * self._bin

    @property
    def deviation(self) -> float:
        middles = self.low + (np.arange(BINS) + 0.5) * self._bin
        return float(np.sqrt(self.shares @ (middles - self.mean) ** 2))

    @property
    def is_resolved(self) -> bool:
        return self.deviation >= LEAST_BINS * self._bin

    @property
    def _bin(self) -> float:
        return (self.high - self.low) / BINS

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        rising = np.cumsum([0, *self.shares]) + np.linspace(0, 1e-9, BINS + 1)
        return np.interp(shares, rising, np.linspace(self.low, self.high, BINS + 1))

    def closer(self) -> tuple[float, float]:
        return self.mean - CLOSER_BINS * self._bin / 2, self.mean + CLOSER_BINS * self._bin / 2


class Scales:
    """A query's parameters are a line for each variable in it: its position and its window."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables = variables

    def windows(self, sums: Sequence[Sum]) -> list[tuple[float, float, float]]:
        """What the next query should look at, if there is to be one."""
        if not sums:
            return [(at, each.low, each.high) for at, each in enumerate(self.variables)]
        if len(sums) == MOST_QUERIES:
            return []
        found = self._read(sums[-1]).items()
        numbers = [(at, scale) for at, scale in found if not self.variables[at].levels]
        return [(at, *scale.closer()) for at, scale in numbers if not scale.is_resolved]

    def query(self, windows: list[tuple[float, float, float]], share: float) -> Query:
        size = sum(self._cells(int(at)) for at, _, _ in windows)
        return Query(size, len(windows) ** 0.5, share, "scales", windows)

    def contributions(self, query: Query, values: np.ndarray) -> RowVectors:
        """A value that is missing, or outside its window, counts nowhere."""
        shape = len(query.parameters), values.shape[1]
        amounts, cells, start = np.empty(shape), np.empty(shape, np.int64), 0
        for line, (at, low, high) in enumerate(query.parameters.tolist()):
            places, count = values[int(at)], self._cells(int(at))
            if not self.variables[int(at)].levels:
                places = (places - low) * (BINS / (high - low))
            amounts[line] = inside = (places >= 0) & (places <= count + 1e-6)
            cells[line] = start + np.minimum(np.where(inside, places, 0), count - 1)
            start += count
        return RowVectors(amounts.T, cells.T)

    def found(self, sums: Sequence[Sum]) -> list[ColumnScale]:
        latest = {at: scale for each in sums for at, scale in self._read(each).items()}
        return [latest[at] for at in range(len(self.variables))]

    def _cells(self, at: int) -> int:
        return len(self.variables[at].levels) or BINS

    def _read(self, summed: Sum) -> dict[int, ColumnScale]:
        scales, start = {}, 0
        for at, low, high in summed.query.parameters.tolist():
            counts = summed.values[start : (start := start + self._cells(int(at)))]
            if self.variables[int(at)].levels:
                counts = np.maximum(counts, summed.noise + 1e-9)
            else:
                counts = _without_noise(counts, summed.noise) + 1e-9
            scales[int(at)] = ColumnScale(low, high, counts / counts.sum())
        return scales


def mean_and_deviation(variable: Variable, scale: ColumnScale) -> tuple[float, float]:
    """Where nearly all records have one value, the others may lie anywhere in the range."""
    fallback = (variable.high - variable.low) / 4
    return scale.mean, scale.deviation if scale.is_resolved else fallback


def _without_noise(counts: np.ndarray, noise: float) -> np.ndarray:
    """The bell curve that fits best, which far less noise can move, and the bins that defy it."""
    if not noise:
        return np.maximum(counts, 0)
    matches = _bells() @ counts
    bell = _bells()[matches.argmax()] * max(matches.max(), 0)
    return np.maximum(np.where(abs(counts - bell) > CLEAR * noise, counts, bell), 0)


@cache
def _bells() -> np.ndarray:
    """Of many middles and widths, each of length 1."""
    middles = np.arange(0, BINS - 0.99, 0.25)[:, None, None]
    widths = np.geomspace(0.25, BINS, 24)[:, None]
    bells = np.exp(-0.5 * ((np.arange(BINS) - middles) / widths) ** 2).reshape(-1, BINS)
    return bells / np.linalg.norm(bells, axis=1, keepdims=True)
