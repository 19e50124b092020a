"""Counts, histograms, means and quantiles of a task's columns and its label."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from veilfed.data.features import log_scale
from veilfed.data.records import Records
from veilfed.data.table import listing
from veilfed.data.tasks import SPAN
from veilfed.errors import VeilfedError
from veilfed.plan.studies import StatisticsPlan
from veilfed.plan.task import Column, TaskPlan, Value
from veilfed.workloads.studies.intervals import (
    LEAST_COUNT,
    Interval,
    Noise,
    estimate,
    is_clear,
    ratio,
)
from veilfed.workloads.studies.tally import Cells, Entries, Tally

# Records are float32, so a value on a bin's lower edge may be stored a little below it.
_EDGE_TOLERANCE = 1e-7

Reader = Callable[[Records], np.ndarray]


@dataclass(frozen=True)
class _Categories:
    """`read` gives each row's position in `values`, or one past the end where it is missing."""

    values: list[Value]
    read: Reader

    def tables(self) -> list[Cells]:
        return [Cells((len(self.values) + 1,))]

    def entries(self, records: Records) -> Iterator[Entries]:
        yield self.read(records), 1.0

    def summarise(self, tables: Iterator[np.ndarray], total: np.ndarray, noise: Noise) -> dict:
        *counts, missing = map(noise.count, next(tables))
        pairs = zip(self.values, counts, strict=True)
        return {"counts": [{"category": v, "count": c} for v, c in pairs], "missing": missing}


@dataclass(frozen=True)
class _Numbers:
    """`read` gives each row's place from 0 to 1 on the column's scale, or NaN if it is missing."""

    low: float
    high: float
    log: bool
    asked: StatisticsPlan
    read: Reader

    def tables(self) -> list[Cells]:
        return [Cells((self.asked.bins + 1,)), Cells((1,))]

    def entries(self, records: Records) -> Iterator[Entries]:
        places, bins = self.read(records).clip(0, 1), self.asked.bins
        cells = np.minimum((places + _EDGE_TOLERANCE) * bins, bins - 1)
        yield np.nan_to_num(cells, nan=bins).astype(np.int64), 1.0
        # Centred, since a value in [-1, 1] costs as much privacy as one in [0, 1].
        yield 0, 2 * (self._value_at(places) - self.low) / (self.high - self.low) - 1

    def summarise(self, tables: Iterator[np.ndarray], total: np.ndarray, noise: Noise) -> dict:
        counts, centred = next(tables), noise.redraw(next(tables))[:, 0]
        redrawn = noise.redraw(counts)
        present = total - redrawn[:, -1]
        amount = self.low * present + (self.high - self.low) * (centred + present) / 2
        edges = self._value_at(np.linspace(0, 1, self.asked.bins + 1)).tolist()
        return {
            "mean": ratio(amount, present, self.low, self.high),
            "quantiles": [
                {"share": share, "quantile": self._quantile(redrawn[:, :-1], share)}
                for share in self.asked.quantiles
            ],
            "histogram": [
                {"from": start, "to": end, "count": noise.count(count)}
                for start, end, count in zip(edges, edges[1:], counts, strict=False)
            ],
            "missing": noise.count(counts[-1]),
        }

    def _quantile(self, redrawn: np.ndarray, share: float) -> Interval | None:
        """Interpolated within its bin. The interval takes in whole bins, as no more is known."""
        bins, totals = self.asked.bins, redrawn.sum(axis=1)
        if not is_clear(totals):
            return None
        # Negative counts stay in: setting them to zero would fill the empty tails with noise.
        below = np.cumsum(np.pad(redrawn, ((0, 0), (1, 0))), axis=1)
        below = np.sort(below / np.maximum(totals, LEAST_COUNT)[:, None], axis=1)
        after = (below < share).sum(axis=1).clip(1, bins)
        start, end = (below[np.arange(len(below)), edge] for edge in (after - 1, after))
        place = estimate(after - 1 + (share - start) / np.maximum(end - start, 1e-12), 0, bins)
        places = np.array([place["value"], np.floor(place["low"]), np.ceil(place["high"])])
        value, low, high = self._value_at(places / bins).tolist()
        return {"value": value, "low": low, "high": high}

    def _value_at(self, places: np.ndarray) -> np.ndarray:
        if not self.log:
            return self.low + places * (self.high - self.low)
        first, last = log_scale(np.array([self.low, self.high]), self.low)
        logs = first + places * (last - first)
        return np.exp(logs) if self.low > 0 else np.sign(logs) * np.expm1(np.abs(logs))


class ColumnTally(Tally):
    def __init__(self, task: TaskPlan, asked: StatisticsPlan) -> None:
        available = _input_columns(task, asked) | _label_columns(task, asked)
        for name in asked.columns or []:
            if name not in available:
                raise VeilfedError(
                    f"statistics.columns names {name!r}, which is not a number or a category of "
                    f"the task. Choose from {listing(list(available))}."
                )
        self._columns = {name: available[name] for name in asked.columns or available}
        tables = [table for column in self._columns.values() for table in column.tables()]
        super().__init__([Cells((1,)), *tables])

    def entries(self, records: Records) -> Iterator[Entries]:
        yield 0, 1.0
        for column in self._columns.values():
            yield from column.entries(records)

    def summarise(self, tables: list[np.ndarray], noise: Noise) -> dict[str, Any]:
        total, rest = noise.redraw(tables[0])[:, 0], iter(tables[1:])
        columns = {name: c.summarise(rest, total, noise) for name, c in self._columns.items()}
        return {"count": noise.count(total[0]), "columns": columns}


def category_reader(task: TaskPlan, name: str) -> Reader:
    """Reads a column's category back from the features: its position, or one past the last."""
    count, features = len(task.columns[name].categories or []), _feature_reader(task, name)

    def read(records: Records) -> np.ndarray:
        codes = features(records)[:, : 1 if count <= 2 else count]
        positions = codes[:, 0] > 0 if count <= 2 else codes.argmax(axis=1)
        return np.where(codes.any(axis=1), positions, count)

    return read


def _number_reader(task: TaskPlan, name: str) -> Reader:
    features = _feature_reader(task, name)

    def read(records: Records) -> np.ndarray:
        scaled, missing = features(records).T
        return np.where(missing, np.nan, _place(scaled))

    return read


def _feature_reader(task: TaskPlan, name: str) -> Reader:
    widths = [column.width for column in task.columns.values()]
    at = list(task.columns).index(name)
    span = slice(sum(widths[:at]), sum(widths[: at + 1]))

    def read(records: Records) -> np.ndarray:
        inputs = records.inputs
        return (inputs["features"] if isinstance(inputs, dict) else inputs)[:, span]

    return read


def _place(scaled: np.ndarray) -> np.ndarray:
    return (scaled.astype(np.float64) + SPAN) / (2 * SPAN)


def _input_columns(task: TaskPlan, asked: StatisticsPlan) -> dict[str, _Categories | _Numbers]:
    def describe(name: str, column: Column) -> _Categories | _Numbers:
        if column.range:
            return _Numbers(*column.range, column.log, asked, _number_reader(task, name))
        return _Categories(column.categories or [], category_reader(task, name))

    return {
        name: describe(name, column) for name, column in task.columns.items() if not column.text
    }


def _label_columns(task: TaskPlan, asked: StatisticsPlan) -> dict[str, _Categories | _Numbers]:
    label, classes = task.label or "label", task.classes or []
    if task.range:
        return {label: _Numbers(*task.range, False, asked, lambda rows: _place(rows.targets))}
    if task.kind == "classification":
        return {label: _Categories(classes, lambda rows: rows.targets)}

    def reader(at: int) -> Reader:
        return lambda rows: (rows.targets[:, at] > 0.5).astype(np.int64)

    names = [f"{task.label}: {name}" if task.label else str(name) for name in classes]
    return {name: _Categories(["no", "yes"], reader(at)) for at, name in enumerate(names)}
