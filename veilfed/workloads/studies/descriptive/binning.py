"""The first queries of a description, which choose each number's limits and bins."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from veilfed.data.records import Records
from veilfed.plan.descriptive import MOST_ZOOMS, DescribePlan
from veilfed.workloads.studies.columns import Numbers
from veilfed.workloads.studies.descriptive.zoom import CELLS, FILLED_TOTAL, Whereabouts
from veilfed.workloads.studies.intervals import LEAST_COUNT, stands_clear
from veilfed.workloads.studies.study import Query, Sum
from veilfed.workloads.studies.tally import CellLayout, Entries, NoisedCells

FIRST, LATER = "first zoom", "zoom"
# A zoom takes the share at which the count is this many deviations of its noise, within limits.
ZOOM_SIGNAL, LEAST_SHARE, MOST_SHARE = 150, 0.025, 0.06
# The first zoom also counts the values that have 0, 1, 2 and more decimals, with this amount.
MOST_DECIMALS, DECIMALS_AMOUNT = 2, 0.7
# Limits that keep more than this share of a range are not worth the risk of cutting values off.
WORTH_NARROWING = 0.5
LEAST_BINS, MOST_NOISED_BINS, MOST_EXACT_BINS, MOST_EXACT_CELLS = 6, 200, 2000, 300_000


class Binning:
    """`final_bound` is that of the query which will fill the bins of so many `groups`."""

    def __init__(
        self, numbers: Sequence[Numbers], asked: DescribePlan, groups: int, final_bound: float
    ) -> None:
        self._numbers, self._asked = numbers, asked
        self._groups, self._final_bound = groups, final_bound

    def layout(self, name: str, parameters: np.ndarray) -> CellLayout:
        moving = sum(not each.settled for each in self._unpacked(parameters))
        tables = [NoisedCells((1,)), *[NoisedCells((CELLS,))] * moving]
        if name == FIRST:
            tables += [NoisedCells((MOST_DECIMALS + 2,), DECIMALS_AMOUNT)] * len(self._numbers)
        return CellLayout(tables)

    def entries(self, query: Query, records: Records) -> Iterator[Entries]:
        yield 0, 1.0
        for column, found in zip(self._numbers, self._unpacked(query.parameters), strict=True):
            if not found.settled:
                yield found.cells(column.read(records).clip(0, 1)), 1.0
        for column in self._numbers if query.name == FIRST else ():
            values = column.numbers(records)
            shifted = values * 10 ** np.arange(MOST_DECIMALS + 1)[:, None]
            decimals = (np.abs(shifted - np.rint(shifted)) > 1e-6).sum(axis=0)
            yield decimals, DECIMALS_AMOUNT * ~np.isnan(values)

    def next_zoom(self, sums: Sequence[Sum]) -> tuple[str, np.ndarray, float] | None:
        """Its name, parameters and share, while a column is worth another look."""
        if not sums:
            first = _packed([Whereabouts()] * len(self._numbers))
            return (FIRST, first, MOST_SHARE) if self._numbers else None
        found = self._found(sums[-1])
        moving = sum(not each.settled for each in found)
        if not moving or len(sums) == MOST_ZOOMS:
            return None
        share = (ZOOM_SIGNAL * sums[-1].unit_noise / _rows(sums[-1])) ** 2 * (1 + moving)
        return LATER, _packed(found), min(max(share, LEAST_SHARE), MOST_SHARE)

    def chosen(self, sums: Sequence[Sum], share: float) -> np.ndarray:
        """For each number in turn: its two limits, its step, how many cuts it has, and those."""
        if not sums:
            return np.zeros(0)
        noise = sums[-1].unit_noise * self._final_bound / math.sqrt(share)
        bins = self._bins(_rows(sums[-1]) / self._groups, noise)
        decimals = self._tables(sums[0])[-len(self._numbers) :]
        parts = []
        for column, found, counts in zip(
            self._numbers, self._found(sums[-1]), decimals, strict=True
        ):
            step = _step(counts, sums[0].noise)
            low, high = self._limits(column, found, step)
            cuts = column.value_at(self._places(found, bins)).clip(low, high)
            if step:  # halfway between the values that there can be
                cuts = (np.floor(cuts / step) + 0.5) * step
            cuts = np.append(cuts[(cuts > low + step / 4) & (cuts < high - step / 4)], [low, high])
            cuts = np.unique(cuts[(cuts > column.low) & (cuts < column.high)])
            parts.append(np.append([low, high, step, len(cuts)], cuts))
        return np.concatenate(parts)

    def _found(self, last: Sum) -> list[Whereabouts]:
        total, *tables = self._tables(last)
        histograms, negligible = iter(tables), last.unit_noise * self._final_bound / 4
        return [
            each if each.settled else each.after(next(histograms), total[0], last.noise, negligible)
            for each in self._unpacked(last.query.parameters)
        ]

    def _tables(self, summed: Sum) -> list[np.ndarray]:
        return self.layout(summed.query.name, summed.query.parameters).split(summed.values)

    def _bins(self, rows: float, noise: float) -> int:
        """So many that the interval of a group's median is about as wide as a bin."""
        if not noise:
            return min(MOST_EXACT_BINS, MOST_EXACT_CELLS // self._groups // len(self._numbers))
        bins = np.arange(LEAST_BINS, MOST_NOISED_BINS)
        errors = np.sqrt(rows + noise**2 * bins) / (2 * rows)
        return LEAST_BINS + int((3 * errors * bins < 1).sum())

    def _limits(self, column: Numbers, found: Whereabouts, step: float) -> tuple[float, float]:
        low, high = column.value_at(np.array(found.limits)).tolist()
        if step:
            low, high = (math.floor(low / step) - 0.5) * step, (math.ceil(high / step) + 0.5) * step
        low = max(low, column.low) if found.limits[0] > 0 else column.low
        high = min(high, column.high) if found.limits[1] < 1 else column.high
        worthwhile = 0 < high - low < WORTH_NARROWING * (column.high - column.low)
        narrow = worthwhile and self._asked.narrow and not found.has_spike
        return (low, high) if narrow else (column.low, column.high)

    def _places(self, found: Whereabouts, bins: int) -> np.ndarray:
        """Of cuts that should leave each bin as many values."""
        shares, asked = np.arange(1, bins) / bins, self._asked.quantiles or (0.5,)
        # No quantile that is asked for should lie in an outer bin, which has no known end.
        first, last = min(asked) / 2, (1 + max(asked)) / 2
        outer = [first] * (first < 1 / bins) + [last] * (last > 1 - 1 / bins)
        places = found.cuts(np.append(shares, outer))
        if found.curve:
            places = np.append(places, _tail_cuts(places, found.curve[0], found.limits))
        if bins > MOST_NOISED_BINS:  # cells are free, so some serve for where the curve is wrong
            places = np.append(places, found.view[0] + shares * np.ptp(found.view))
        return places

    def _unpacked(self, parameters: np.ndarray) -> list[Whereabouts]:
        lines = parameters.reshape(len(self._numbers), 9).tolist()
        return [
            Whereabouts(
                (low, high),
                (first, last),
                (median, scale, skew) if scale else None,
                done > 0,
                spike > 0,
            )
            for low, high, first, last, median, scale, skew, done, spike in lines
        ]


def _packed(found: Sequence[Whereabouts]) -> np.ndarray:
    return np.array(
        [[*f.limits, *f.view, *(f.curve or (0, 0, 0)), f.settled, f.has_spike] for f in found]
    )


def _tail_cuts(cuts: np.ndarray, median: float, limits: tuple[float, float]) -> list[float]:
    """Bins that grow from the outer cuts to the limits. They show how heavy each tail is, and
    serve a group that lies in one."""
    return [
        median + (cut - median) * ((limit - median) / (cut - median)) ** step
        for cut, limit in zip((cuts.min(), cuts.max()), limits, strict=True)
        if (limit - cut) * (cut - median) > 0
        for step in (1 / 3, 2 / 3)
    ]


def _rows(zoom: Sum) -> float:
    return max(float(zoom.values[0]), 1.0)


def _step(decimals: np.ndarray, noise: float) -> float:
    """1, 0.1 or 0.01 if the values are clearly multiples of that, or else 0."""
    for most in range(MOST_DECIMALS + 1):
        coarse, finer = np.split(decimals, [most + 1])
        none_finer = finer.sum() < max(FILLED_TOTAL * noise * len(finer) ** 0.5, LEAST_COUNT)
        if none_finer and stands_clear(coarse.sum(), noise * len(coarse) ** 0.5):
            return 10.0**-most
    return 0.0
