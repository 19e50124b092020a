"""Counts, histograms, means and quantiles of a task's columns and its label."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from veilfed.data.records import Records
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.columns import Categories, Numbers, column_named, readable_columns
from veilfed.workloads.studies.intervals import (
    LEAST_COUNT,
    CellNoise,
    Interval,
    estimate,
    is_clear,
    ratio,
)
from veilfed.workloads.studies.tally import Entries, NoisedCells, Tally

# Records are float32, so a value on a bin's lower edge may be stored a little below it.
_EDGE_TOLERANCE = 1e-7


class Statistics(Tally):
    def __init__(self, plan: Plan) -> None:
        assert plan.statistics
        self._asked, available = plan.statistics, readable_columns(plan.task)
        self._columns = {
            name: column_named(available, name, "statistics.columns")
            for name in self._asked.columns or available
        }
        tables = [NoisedCells((1,))]
        for column in self._columns.values():
            if isinstance(column, Categories):
                tables.append(NoisedCells((len(column.values) + 1,)))
            else:
                tables += [NoisedCells((self._asked.bins + 1,)), NoisedCells((1,))]
        super().__init__(plan, tables)

    def entries(self, records: Records) -> Iterator[Entries]:
        yield 0, 1.0
        for column in self._columns.values():
            if isinstance(column, Categories):
                yield column.read(records), 1.0
                continue
            places, bins = column.read(records).clip(0, 1), self._asked.bins
            cells = np.minimum((places + _EDGE_TOLERANCE) * bins, bins - 1)
            yield np.nan_to_num(cells, nan=bins).astype(np.int64), 1.0
            # Centred, since a value in [-1, 1] costs as much privacy as one in [0, 1].
            yield 0, 2 * (column.value_at(places) - column.low) / (column.high - column.low) - 1

    def summarise(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        total, rest, columns = noise.redraw(tables[0])[:, 0], iter(tables[1:]), {}
        for name, column in self._columns.items():
            if isinstance(column, Numbers):
                columns[name] = self._numbers(column, next(rest), next(rest), total, noise)
                continue
            *counts, missing = map(noise.count, next(rest))
            pairs = zip(column.values, counts, strict=True)
            counted = [{"category": value, "count": count} for value, count in pairs]
            columns[name] = {"counts": counted, "missing": missing}
        return {"count": noise.count(total[0]), "columns": columns}

    def _numbers(
        self,
        column: Numbers,
        counts: np.ndarray,
        sums: np.ndarray,
        total: np.ndarray,
        noise: CellNoise,
    ) -> dict[str, Any]:
        centred, redrawn = noise.redraw(sums)[:, 0], noise.redraw(counts)
        present = total - redrawn[:, -1]
        amount = column.low * present + (column.high - column.low) * (centred + present) / 2
        edges = column.value_at(np.linspace(0, 1, self._asked.bins + 1)).tolist()
        return {
            "mean": ratio(amount, present, column.low, column.high),
            "quantiles": [
                {"share": share, "quantile": _quantile(column, redrawn[:, :-1], share)}
                for share in self._asked.quantiles
            ],
            "histogram": [
                {"from": start, "to": end, "count": noise.count(count)}
                for start, end, count in zip(edges, edges[1:], counts, strict=False)
            ],
            "missing": noise.count(counts[-1]),
        }


def _quantile(column: Numbers, redrawn: np.ndarray, share: float) -> Interval | None:
    """Interpolated within its bin. The interval takes in whole bins, as no more is known."""
    bins, totals = redrawn.shape[1], redrawn.sum(axis=1)
    if not is_clear(totals):
        return None
    # Negative counts stay in: setting them to zero would fill the empty tails with noise.
    below = np.cumsum(np.pad(redrawn, ((0, 0), (1, 0))), axis=1)
    below = np.sort(below / np.maximum(totals, LEAST_COUNT)[:, None], axis=1)
    after = (below < share).sum(axis=1).clip(1, bins)
    start, end = (below[np.arange(len(below)), edge] for edge in (after - 1, after))
    place = estimate(after - 1 + (share - start) / np.maximum(end - start, 1e-12), 0, bins)
    places = np.array([place["value"], np.floor(place["low"]), np.ceil(place["high"])])
    value, low, high = column.value_at(places / bins).tolist()
    return {"value": value, "low": low, "high": high}
