"""Encode a table's input columns from the plan's public facts alone."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from veilfed.data.cells import MISSING, UNKNOWN, positions
from veilfed.data.limits import MAX_ARRAY_BYTES, check_limit
from veilfed.data.numbers import NumberReader
from veilfed.data.records import Inputs
from veilfed.data.table import Table
from veilfed.data.tasks import SPAN
from veilfed.data.text import hash_words, tokenize
from veilfed.errors import VeilfedError
from veilfed.plan.task import Column, TaskPlan, written

# Far outside its typical interval, one value would take up a record's whole clipping bound.
MAX_FEATURE = 6.0
# A strict column may have this many values that do not fit, or this share.
STRAY_VALUES, STRAY_SHARE = 2, 0.01
_BLOCK_ROWS, _MOST_THREADS = 32_768, 4


def log_scale(values: np.ndarray, low: float) -> np.ndarray:
    """The logarithm; for a range that reaches 0 or below, log(1 + |x|) with the sign of x."""
    return np.log(values) if low > 0 else np.sign(values) * np.log1p(np.abs(values))


def from_log_scale(logs: np.ndarray, low: float) -> np.ndarray:
    return np.exp(logs) if low > 0 else np.sign(logs) * np.expm1(np.abs(logs))


def scale_numbers(values: np.ndarray, column: Column) -> np.ndarray:
    """Clamp to the range, then map `typical` to [-1, 1], or else the range to [-SPAN, SPAN]."""
    assert column.range is not None
    values, ends = values.clip(*column.range), np.array(column.typical or column.range)
    if column.log:
        values, ends = log_scale(values, column.range[0]), log_scale(ends, column.range[0])
    values -= ends[0]
    values /= max(ends[1] - ends[0], np.finfo(float).tiny)
    values *= 2
    values -= 1
    if column.typical:
        return values.clip(-MAX_FEATURE, MAX_FEATURE, out=values)
    values *= SPAN
    return values


def _fill(out: np.ndarray, column: Column, read: np.ndarray) -> None:
    """Two categories are -1 and 1; more are one-hot, less their mean. Missing is all zeros."""
    if column.categories is None:
        gaps = np.isnan(read)
        out[:, 0] = scale_numbers(read, column)
        out[gaps, 0] = 0
    elif (count := len(column.categories)) <= 2:
        gaps = read < 0
        out[:, 0] = np.where(gaps, 0, 2 * read - 1)
    else:
        gaps, rest = read < 0, np.float32(-1 / count)
        out[:, :count] = np.where(gaps, np.float32(0), rest)[:, None]
        rows = np.flatnonzero(~gaps)
        out[rows, read[rows]] = rest + 1
    if column.flag_missing:
        out[:, -1] = gaps


def feature_names(task: TaskPlan) -> list[str]:
    """Of a table's numbers and categories, in the order in which they are encoded."""
    names = []
    for name, column in task.columns.items():
        values = column.categories or []
        names += [name] * bool(column.range)
        names += [
            f"{name}={written(value)}" for value in (values[1:] if len(values) == 2 else values)
        ]
        names += [f"{name} is missing"] * column.flag_missing
    return names


def encode_inputs(
    table: Table, task: TaskPlan, numbers: NumberReader, folder: Path, counts: Counter[str]
) -> Inputs:
    """The model's inputs. `counts` learns how many values each rule touched."""
    width = sum(column.width for column in task.columns.values())
    tokens = task.text_column.length if task.text_column else 0
    check_limit(4 * len(table) * (width + tokens), MAX_ARRAY_BYTES, "encoded bytes", table.place)
    inputs: dict[str, np.ndarray] = {}
    read: list[tuple[Column, np.ndarray]] = []
    for name, column in task.columns.items():
        if column.tokenizer:
            inputs |= tokenize(table.text(name).texts(), column, folder)
        elif column.text:
            inputs["tokens"] = hash_words(table.text(name).texts(), column)
        elif column.categories:
            found = positions(table.text(name), column.categories, column.missing)
            counts[f"missing in {name!r}"] += _count(found == MISSING)
            unlisted = f"not among the categories of {name!r} (taken as missing)"
            counts[unlisted] += _count(found == UNKNOWN)
            check_strict(table, name, column, found == UNKNOWN)
            read.append((column, found))
        elif column.range:
            values = numbers.read(name, column.missing, column.range)
            counts[f"missing in {name!r}"] += _count(np.isnan(values))
            outside = (values < column.range[0]) | (values > column.range[1])
            counts[f"outside the range of {name!r} (clamped)"] += _count(outside)
            check_strict(table, name, column, outside)
            read.append((column, values))
    if width:
        inputs["features"] = _side_by_side(read, len(table), width)
    return inputs if len(inputs) > 1 else next(iter(inputs.values()))


def check_strict(table: Table, name: str, column: Column, misfits: np.ndarray) -> None:
    if column.strict and (many := _count(misfits)) > max(STRAY_VALUES, STRAY_SHARE * len(misfits)):
        allowed = f"categories {column.categories}" if column.categories else "range"
        raise VeilfedError(
            f"{table.describe(name, int(misfits.argmax()))} is outside the column's {allowed}, "
            f"and so are {many - 1:,} more. Give the codes that the data has, or map them; list "
            "a code that means no value under missing."
        )


def _side_by_side(read: list[tuple[Column, np.ndarray]], rows: int, width: int) -> np.ndarray:
    """Columns are filled in blocks of rows that stay in the processor's cache."""
    features = np.empty((rows, width), dtype=np.float32)

    def fill_from(first: int) -> None:
        part, start = slice(first, first + _BLOCK_ROWS), 0
        block = np.empty_like(features[part], order="F")
        for column, values in read:
            _fill(block[:, start : start + column.width], column, values[part])
            start += column.width
        features[part] = block

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        list(threads.map(fill_from, range(0, rows, _BLOCK_ROWS)))
    return features


def _count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))
