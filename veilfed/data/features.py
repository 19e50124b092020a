"""Encode a table's input columns from the plan's public facts alone."""

from collections import Counter
from pathlib import Path

import numpy as np

from veilfed.data.cells import MISSING, UNKNOWN, positions
from veilfed.data.limits import MAX_ARRAY_BYTES, check_limit
from veilfed.data.numbers import NumberReader
from veilfed.data.records import Inputs
from veilfed.data.table import Table
from veilfed.data.tasks import SPAN
from veilfed.data.text import hash_words, tokenize
from veilfed.plan.task import Column, TaskPlan

# Far outside its typical interval, one value would take up a record's whole clipping bound.
MAX_FEATURE = 6.0


def log_scale(values: np.ndarray, low: float) -> np.ndarray:
    """The logarithm; for a range that reaches 0 or below, log(1 + |x|) with the sign of x."""
    return np.log(values) if low > 0 else np.sign(values) * np.log1p(np.abs(values))


def scale_numbers(values: np.ndarray, column: Column) -> np.ndarray:
    """Clamp to the range, then map `typical` to [-1, 1], or else the range to [-SPAN, SPAN]."""
    assert column.range is not None
    values, ends = values.clip(*column.range), np.array(column.typical or column.range)
    if column.log:
        values, ends = log_scale(values, column.range[0]), log_scale(ends, column.range[0])
    shares = (values - ends[0]) / max(ends[1] - ends[0], np.finfo(float).tiny)
    return ((2 * shares - 1) * (1 if column.typical else SPAN)).clip(-MAX_FEATURE, MAX_FEATURE)


def _category_codes(count: int, found: np.ndarray, out: np.ndarray) -> None:
    """Two categories are -1 and 1; more are one-hot, less their mean. Missing is all zeros."""
    rows = np.flatnonzero(found >= 0)
    if count <= 2:
        out[rows, 0] = 2 * found[rows] - 1
    else:
        out[rows, :count] = -1 / count
        out[rows, found[rows]] += 1


def encode_inputs(
    table: Table, task: TaskPlan, numbers: NumberReader, folder: Path, counts: Counter[str]
) -> Inputs:
    """The model's inputs. `counts` learns how many values each rule touched."""
    width = sum(column.width for column in task.columns.values())
    tokens = task.text_column.length if task.text_column else 0
    check_limit(4 * len(table) * (width + tokens), MAX_ARRAY_BYTES, "encoded bytes", table.place)
    # Filled a column at a time, which is far quicker where each lies in one piece.
    features = np.zeros((len(table), width), dtype=np.float32, order="F")
    inputs: dict[str, np.ndarray] = {}
    start = 0
    for name, column in task.columns.items():
        out = features[:, start : start + column.width]
        start += column.width
        if column.text:
            texts = table.text(name).texts()
            if column.tokenizer:
                inputs |= tokenize(texts, column, folder)
            else:
                inputs["tokens"] = hash_words(texts, column)
            continue
        if column.categories:
            found = positions(table.text(name), column.categories, column.missing)
            _category_codes(len(column.categories), found, out)
            counts[f"missing in {name!r}"] += int((found == MISSING).sum())
            unlisted = f"not among the categories of {name!r} (taken as missing)"
            counts[unlisted] += int((found == UNKNOWN).sum())
            gaps = found < 0
        else:
            assert column.range is not None
            values = numbers.read(name, column.missing, column.range)
            gaps = np.isnan(values)
            out[:, 0] = np.where(gaps, 0, scale_numbers(values, column))
            counts[f"missing in {name!r}"] += int(gaps.sum())
            outside = (values < column.range[0]) | (values > column.range[1])
            counts[f"outside the range of {name!r} (clamped)"] += int(outside.sum())
        if column.flag_missing:
            out[:, -1] = gaps
    if width:
        inputs["features"] = np.ascontiguousarray(features)
    return inputs if len(inputs) > 1 else next(iter(inputs.values()))
