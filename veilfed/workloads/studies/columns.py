"""A task's columns and its label, read back from encoded records."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from veilfed.data.cells import Matcher
from veilfed.data.features import from_log_scale, log_scale
from veilfed.data.records import Records
from veilfed.data.table import listing
from veilfed.data.tasks import SPAN, task_for
from veilfed.errors import VeilfedError
from veilfed.plan.task import Column, TaskPlan, Value, written

MADE_UP_ROWS = 64

Reader = Callable[[Records], np.ndarray]


@dataclass(frozen=True)
class Categories:
    """`read` gives each row's position in `values`, or one past the end where it is missing."""

    values: list[Value]
    read: Reader

    def values_in(self, records: Records) -> list[Value | None]:
        known = [*self.values, None]
        return [known[position] for position in self.read(records).tolist()]

    def is_missing(self, records: Records) -> np.ndarray:
        return self.read(records) == len(self.values)

    @property
    def is_numeric(self) -> bool:
        return not any(isinstance(value, str) for value in self.values)

    def numbers(self, records: Records) -> np.ndarray:
        """Of categories that are numbers, with NaN where one is missing."""
        return np.array([*self.values, np.nan], np.float64)[self.read(records)]

    def position_of(self, value: Value, place: str) -> int:
        """As if a cell held it. `place` starts the error's sentence."""
        if (position := Matcher(self.values).position(written(value))) < 0:
            raise VeilfedError(
                f"{place} {value!r:.80}, which is not among its categories. "
                f"Choose from {listing(self.values)}."
            )
        return position


@dataclass(frozen=True)
class Numbers:
    """`read` gives each row's place from 0 to 1 on the column's scale, or NaN if it is missing."""

    low: float
    high: float
    log: bool
    read: Reader

    def values_in(self, records: Records) -> list[Value | None]:
        return [None if math.isnan(value) else value for value in self.numbers(records).tolist()]

    def is_missing(self, records: Records) -> np.ndarray:
        return np.isnan(self.read(records))

    def numbers(self, records: Records) -> np.ndarray:
        """Rounded to the digits that float32 keeps, so that 53 does not come back as 52.99999."""
        values = self.value_at(self.read(records).clip(0, 1))
        spans = self.high - self.low
        if self.log:
            spans = 10 * (np.abs(values) + (self.low <= 0))
        with np.errstate(invalid="ignore"):
            scales = 10.0 ** np.floor(7 - np.log10(spans))
            return (np.rint(values * scales) / scales).clip(self.low, self.high)

    def value_at(self, places: np.ndarray) -> np.ndarray:
        if not self.log:
            return self.low + places * (self.high - self.low)
        first, last = log_scale(np.array([self.low, self.high]), self.low)
        return from_log_scale(first + places * (last - first), self.low)


def readable_columns(task: TaskPlan) -> dict[str, Categories | Numbers]:
    columns = {name: _column(task.columns[name], span) for name, span in _spans(task).items()}
    return columns | _label_columns(task)


def column_named(
    columns: Mapping[str, Categories | Numbers], name: str, key: str
) -> Categories | Numbers:
    if name not in columns:
        raise VeilfedError(
            f"{key} names {name!r:.80}, which is not a number or a category of the task, "
            "as `columns` describes it. "
            f"Choose from {listing(list(columns))}."
        )
    return columns[name]


def made_up_records(task: TaskPlan, missing: bool = False) -> Records:
    """Rows of all sorts of values, or with every input missing."""
    random, shape = np.random.default_rng(0), task_for(task).input_shape
    shapes = shape if isinstance(shape, dict) else {"": shape}
    inputs = {name: np.ones((MADE_UP_ROWS, *each), np.float32) for name, each in shapes.items()}
    targets: np.ndarray = random.integers(len(task.classes or [0]), size=MADE_UP_ROWS)
    if task.kind != "classification":
        targets = random.random((MADE_UP_ROWS, len(task.classes)) if task.classes else MADE_UP_ROWS)
    if task.ranges or task.is_dense:
        targets = task_for(task).made_up_targets(MADE_UP_ROWS)
    if task.kind == "survival":
        times = random.uniform(0, (task.times or [1])[-1], MADE_UP_ROWS)
        targets = np.stack([times, random.integers(2, size=MADE_UP_ROWS)], 1).astype(np.float32)
    records = Records(inputs.get("", inputs), targets)
    for name, span in _spans(task).items():
        part = _features(records)[:, span]
        part[:] = 0 if missing else random.uniform(-SPAN, SPAN, part.shape)
        if task.columns[name].flag_missing:
            part[:, -1] = missing
    return records


def _spans(task: TaskPlan) -> dict[str, slice]:
    """Where each column lies among the features. Text has none."""
    ends = accumulate(column.width for column in task.columns.values())
    spans = zip(task.columns.items(), ends, strict=True)
    return {name: slice(end - column.width, end) for (name, column), end in spans if column.width}


def _features(records: Records) -> np.ndarray:
    return records.inputs["features"] if isinstance(records.inputs, dict) else records.inputs


def _column(column: Column, span: slice) -> Categories | Numbers:
    def place(records: Records) -> np.ndarray:
        scaled, missing = _features(records)[:, span].T
        return np.where(missing, np.nan, _place(scaled))

    def position(records: Records) -> np.ndarray:
        count = len(column.categories or [])
        codes = _features(records)[:, span][:, : 1 if count <= 2 else count]
        positions = codes[:, 0] > 0 if count <= 2 else codes.argmax(axis=1)
        return np.where(codes.any(axis=1), positions, count)

    if column.range:
        return Numbers(*column.range, column.log, place)
    return Categories(column.categories or [], position)


def _place(scaled: np.ndarray) -> np.ndarray:
    return (scaled.astype(np.float64) + SPAN) / (2 * SPAN)


def _label_columns(task: TaskPlan) -> dict[str, Categories | Numbers]:
    if not task.has_label or task.kind == "survival" or task.is_dense:
        return {}

    def target(at: int) -> Reader:
        return lambda rows: _place(rows.targets[:, at])

    if task.ranges:
        ranges = enumerate(task.ranges.items())
        return {name: Numbers(*interval, False, target(at)) for at, (name, interval) in ranges}
    label, classes = task.label or "label", task.classes or []
    if task.range:
        return {label: Numbers(*task.range, False, lambda rows: _place(rows.targets))}
    if task.kind == "classification":
        return {label: Categories(classes, lambda rows: rows.targets)}

    def reader(at: int) -> Reader:
        return lambda rows: (rows.targets[:, at] > 0.5).astype(np.int64)

    names = [f"{task.label}: {name}" if task.label else str(name) for name in classes]
    return {name: Categories(["no", "yes"], reader(at)) for at, name in enumerate(names)}
