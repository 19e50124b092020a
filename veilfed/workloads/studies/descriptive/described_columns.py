"""How one column of a first table is counted, and the rows of the table that its sums give."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from veilfed.data.records import Records
from veilfed.workloads.studies.built_in import bins_of
from veilfed.workloads.studies.columns import Categories, Numbers
from veilfed.workloads.studies.descriptive.counting import figures
from veilfed.workloads.studies.descriptive.summaries import (
    MOMENT_WEIGHTS,
    Spread,
    moment_terms,
    quantile,
    standardised_difference,
)
from veilfed.workloads.studies.intervals import LEAST_COUNT, Interval, around, proportion
from veilfed.workloads.studies.tally import Entries, NoisedCells

# So many deviations of the noise beyond a limit show that the limit cuts values off.
CUT_OFF = 3.5
# Fewer are taken to lie this many times as far from the mean as the limit does, and to number this
# many deviations of the noise more than their count. The second of each is for a heavy tail.
OUTLYING, UNSEEN = (2.5, 4.0), (0.5, 1.25)
# A tail is heavy if its outermost bins together hold so many deviations of their noise.
TAIL_BINS, HEAVY = 3, 1.25

Row = dict[str, Any]


@dataclass(frozen=True)
class GroupSums:
    """One group's part of a column's tables. The first holds counts, with the missing last."""

    tables: list[np.ndarray]
    rows: tuple[float, float]  # the group's size, and the variance of its noise
    noise: float  # the variance in each cell
    design_effect: float
    missing_effect: float


class DescribedColumn(ABC):
    @abstractmethod
    def tables(self, groups: int) -> list[NoisedCells]: ...

    @abstractmethod
    def entries(self, records: Records, groups: np.ndarray) -> Iterator[Entries]: ...

    @abstractmethod
    def centres(self, sums: GroupSums) -> np.ndarray:
        """What `residuals` needs to know of a group."""

    @abstractmethod
    def residuals(self, records: Records, centres: np.ndarray) -> np.ndarray:
        """From a line of `centres` for each row. They are about 1 at most, and 0 if missing."""

    @abstractmethod
    def rows(self, own: GroupSums, first: GroupSums | None) -> Iterator[Row]:
        """`first` is the group to compare with."""

    def missing_rows(self, own: GroupSums) -> Iterator[Row]:
        present, missing = own.tables[0][:-1], own.tables[0][-1]
        noises = own.noise, len(present) * own.noise
        share = proportion(missing, present.sum(), noises, own.missing_effect)
        yield _row("missing", around(missing, math.sqrt(own.noise), least=0))
        yield _row("percent missing", share, scale=100)


class DescribedCategory(DescribedColumn):
    def __init__(self, column: Categories) -> None:
        self.column, self._levels = column, len(column.values)

    def tables(self, groups: int) -> list[NoisedCells]:
        return [NoisedCells((groups, self._levels + 1))]

    def entries(self, records: Records, groups: np.ndarray) -> Iterator[Entries]:
        yield groups * (self._levels + 1) + self.column.read(records), 1.0

    def centres(self, sums: GroupSums) -> np.ndarray:
        counts = sums.tables[0][:-1].clip(LEAST_COUNT)
        return counts / counts.sum()

    def residuals(self, records: Records, centres: np.ndarray) -> np.ndarray:
        own = self.column.read(records)[:, None] == np.arange(self._levels)
        return (own - centres) * own.any(axis=1, keepdims=True) / math.sqrt(2)

    def rows(self, own: GroupSums, first: GroupSums | None) -> Iterator[Row]:
        for at, level in enumerate(self.column.values):
            split = self._split(own, at)
            yield _row("count", around(split[0], math.sqrt(own.noise), least=0), level)
            yield _row("percent", proportion(*split), level, scale=100)
            if first:
                spreads = Spread.of_share(*split), Spread.of_share(*self._split(first, at))
                yield _row("smd", standardised_difference(*spreads, of_shares=True), level)

    def _split(self, sums: GroupSums, at: int) -> tuple[float, float, tuple[float, float], float]:
        counts, noises = sums.tables[0][:-1], (sums.noise, (self._levels - 1) * sums.noise)
        return counts[at], counts.sum() - counts[at], noises, sums.design_effect


class DescribedNumber(DescribedColumn):
    """Means take values within `limits`. `cuts` part the bins, and a bin holds its upper edge.

    Values are multiples of `step`, unless that is 0.
    """

    def __init__(
        self,
        column: Numbers,
        limits: tuple[float, float],
        cuts: np.ndarray,
        step: float,
        quantiles: Sequence[float],
    ) -> None:
        self.column, self.limits, self._cuts = column, limits, cuts
        self._step, self._quantiles = step, quantiles
        self._middle, self._half = limits[0] / 2 + limits[1] / 2, (limits[1] - limits[0]) / 2

    def tables(self, groups: int) -> list[NoisedCells]:
        moments = [NoisedCells((groups,), weight) for weight in MOMENT_WEIGHTS]
        return [NoisedCells((groups, len(self._cuts) + 2)), *moments]

    def entries(self, records: Records, groups: np.ndarray) -> Iterator[Entries]:
        values, cells = self.column.numbers(records), len(self._cuts) + 2
        bins = np.where(np.isnan(values), cells - 1, bins_of(values, self._cuts))
        yield groups * cells + bins, 1.0
        for terms in moment_terms(self._scaled(values, missing=0.0)):
            yield groups, terms

    def centres(self, sums: GroupSums) -> np.ndarray:
        if (spread := self._spread(sums)) is None:
            return np.array([0.0, 1.0])
        return np.array(
            [
                spread.mean,
                np.clip(3 * replace(spread, variance_room=0).deviation()["high"], 1e-6, 1),
            ]
        )

    def residuals(self, records: Records, centres: np.ndarray) -> np.ndarray:
        scaled = self._scaled(self.column.numbers(records), missing=np.nan)
        return (scaled - centres[:, 0]) / centres[:, 1]

    def cuts_off(self, sums: GroupSums) -> bool:
        """Whether the counts show values beyond the limits, which would bias a mean."""
        return max(self._beyond(sums)) > max(CUT_OFF * math.sqrt(sums.noise), LEAST_COUNT)

    def rows(self, own: GroupSums, first: GroupSums | None) -> Iterator[Row]:
        spread = self._spread(own)
        mean = self._in_units(spread.mean_interval()) if spread else None
        yield _row("mean", mean)
        yield _row("sd", spread.deviation() if spread else None, scale=self._half)
        for share in self._quantiles:
            yield _row(
                "median" if share == 0.5 else f"{100 * share:g}%", self._quantile(own, share)
            )
        if first:
            yield _row("smd", standardised_difference(spread, self._spread(first)))

    def _beyond(self, sums: GroupSums, bins: int = 1) -> np.ndarray:
        """The noised counts below and above the limits. More `bins` take in some from within."""
        counts = sums.tables[0][:-1]
        narrowed = self.limits[0] > self.column.low, self.limits[1] < self.column.high
        return np.array([counts[:bins].sum(), counts[-bins:].sum()]) * narrowed

    def _with_room_for_outliers(self, spread: Spread, sums: GroupSums) -> Spread:
        """For as many beyond the limits as the counts suggest. A variance gets more, as a few
        outliers that no count shows can make up much of it."""
        ends = (np.array([self.column.low, self.column.high]) - self._middle) / self._half
        centre, present = min(max(spread.mean, -1), 1), sums.rows[0] - sums.tables[0][-1]
        noise, beyond = math.sqrt(sums.noise), self._beyond(sums)
        heavy = self._beyond(sums, TAIL_BINS) > HEAVY * noise * TAIL_BINS**0.5
        to_limits = np.array([-1, 1]) - centre
        to_outliers = (np.take(OUTLYING, heavy) * to_limits).clip(*ends - centre)
        most = beyond.clip(0) + np.take(UNSEEN, heavy) * noise
        lower, higher = (most - noise).clip(0) / present * (to_outliers - to_limits)
        unseen = most / present @ (to_outliers**2 - to_limits**2)
        return replace(spread, mean_room=(lower, higher), variance_room=max(unseen, 0))

    def _quantile(self, sums: GroupSums, share: float) -> Interval | None:
        low, high, outward = self.column.low, self.column.high, self._step / 2
        edges = np.concatenate([[low - outward], self._cuts, [high + outward]])
        found = quantile(sums.tables[0][:-1], edges, share, sums.noise, sums.design_effect)
        if found is None or not self._step:
            return found
        # Edges lie halfway between the steps, and an end on an edge belongs to the bin inside.
        steps = np.array([found["value"], found["low"], found["high"]]) / self._step
        nearest = np.rint(steps + np.array([0, 1e-7, -1e-7])) * self._step
        value, first, last = nearest.round(6).clip(low, high).tolist()
        return {"value": value, "low": min(first, value), "high": max(last, value)}

    def _spread(self, sums: GroupSums) -> Spread | None:
        if self.cuts_off(sums):
            return None
        terms, missing = np.array(sums.tables[1:]), sums.tables[0][-1]
        spread = Spread.of_numbers(terms, sums.rows, missing, sums.noise, sums.design_effect)
        return spread and self._with_room_for_outliers(spread, sums)

    def _in_units(self, scaled: Interval) -> Interval:
        figures = self._middle + self._half * np.array(
            [scaled["value"], scaled["low"], scaled["high"]]
        )
        value, low, high = figures.clip(self.column.low, self.column.high).tolist()
        return {"value": value, "low": low, "high": high}

    def _scaled(self, values: np.ndarray, missing: float) -> np.ndarray:
        scaled = ((values - self._middle) / self._half).clip(-1, 1)
        return np.where(np.isnan(values), missing, scaled)


def _row(statistic: str, found: Interval | None, category: Any = None, scale: float = 1.0) -> Row:
    return {"category": category, "statistic": statistic, **figures(found, scale)}
