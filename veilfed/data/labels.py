"""Turn labels and person ids into targets and units."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.dtypes import StringDType

from veilfed.data.cells import MISSING, UNKNOWN, check_code, is_missing, positions
from veilfed.data.column import Cells, as_written, cell_text
from veilfed.data.dense_tasks import mask_values
from veilfed.data.numbers import NumberReader, readings
from veilfed.data.stored_rows import blocks, gathered
from veilfed.data.table import IN_QUOTES, Table, listing, quoted
from veilfed.data.tasks import Regression
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan, Value, comparable

Describe = Callable[[int], str]
"""Names a row's place and value, to start an error."""
Targets = tuple[np.ndarray, np.ndarray]
"""The targets, and a flag for each row that has a label."""

_CLASS_SEPARATOR = re.compile(r"[|;,]")


def has_numeric_label(task: TaskPlan) -> bool:
    return task.kind in ("regression", "survival") or task.thresholds is not None


def numeric_labels(task: TaskPlan) -> list[str]:
    """The label's columns that are read as numbers."""
    return list(task.ranges or task.label_columns[: has_numeric_label(task)])


def table_targets(
    table: Table, task: TaskPlan, numbers: NumberReader, counts: Counter[str]
) -> Targets:
    if not task.label_columns:
        return np.zeros(len(table), np.int64), np.ones(len(table), bool)
    if task.ranges:
        each = task.each_target().values()
        return _side_by_side([table_targets(table, own, numbers, counts) for own in each])
    name = task.label_columns[0]
    if event := task.event:
        flags = _events(table.text(event), task, lambda row: table.describe(event, row))
        return _follow_up(numbers.read(name, task.missing, [0, *(task.times or ())]), flags)
    if has_numeric_label(task):
        return _from_numbers(
            numbers.read(name, task.missing, task.range or task.thresholds or ()), task, counts
        )
    if task.kind == "classification":
        found = _find(
            table.text(name), task.classes or [], task, lambda row: table.describe(name, row)
        )
        return found, found != MISSING
    if task.label is not None:
        return _from_lists(table.text(name), task, lambda row: table.describe(name, row))
    flags = np.stack([_flags(table, name, task) for name in task.label_columns], axis=1)
    return flags.astype(np.float32), (flags != MISSING).all(axis=1)


def refuse_skipped_records(table: Table, task: TaskPlan) -> None:
    """Its label, or any value if there is none, tells a record that was passed over from prose."""
    if not table.skipped:
        return
    word = "row" if table.typed else "line"
    cells = [row[name] for _, row, _ in table.skipped for name in task.label_columns[:1]]
    if not task.label_columns:
        labelled = [_holds_a_value(row, task) for _, row, _ in table.skipped]
    elif has_numeric_label(task):
        labelled = list(map(is_number, cells))
    elif task.kind == "multilabel" and task.label:
        # A list that names no class is a label too, but among the titles it is an empty cell.
        named = _from_lists(Cells(cells), task.model_copy(update={"other_labels": "skip"}), str)[0]
        labelled = [
            IN_QUOTES in why or row.any()
            for (*_, why), row in zip(table.skipped, named, strict=True)
        ]
    else:
        classes = (task.classes or []) if task.label else [0, 1]
        labelled = list(positions(Cells(cells), classes) >= 0)
    if any(labelled):
        line, _, why = table.skipped[labelled.index(True)]
        raise VeilfedError(f"{table.place}, {word} {line} reads as a record, but {why}")


def is_number(cell: str) -> bool:
    return bool(readings(cell)) and not is_missing(cell)


def _holds_a_value(row: dict[str, str], task: TaskPlan) -> bool:
    return any(
        positions(Cells([row[name]]), column.categories)[0] >= 0
        if column.categories
        else is_number(row[name])
        for name, column in task.columns.items()
    )


def array_targets(labels: np.ndarray, task: TaskPlan, place: str, counts: Counter[str]) -> Targets:
    classes = task.classes or []
    if task.kind == "segmentation":
        return mask_positions(labels, task, place), np.ones(len(labels), bool)
    labels = np.asarray(labels)
    if task.ranges:
        if labels.shape[1:] != (len(task.ranges),):
            raise VeilfedError(
                f"{place}: y has shape {labels.shape}, but task.ranges names {len(task.ranges)} "
                "targets. Give a column for each, in that order."
            )
        each = zip(labels.T, task.each_target().values(), strict=True)
        return _side_by_side([array_targets(column, own, place, counts) for column, own in each])
    if labels.dtype == object and (has_numeric_label(task) or task.kind == "multilabel"):
        labels = np.array([float(str(y)) if isinstance(y, np.floating) else y for y in labels])
    if task.kind == "survival":
        if labels.dtype.kind not in "biuf" or labels.shape[1:] != (2,):
            raise VeilfedError(
                f"{place}: y has shape {labels.shape}, but survival takes two numbers a record: "
                "the time, then the event."
            )
        cells = Cells(map(cell_text, labels[:, 1]))
        flags = _events(cells, task, lambda at: f"{place}, y[{at}]: {quoted(labels[at, 1])}")
        return _follow_up(
            np.where(np.isin(labels[:, 0], _codes(task)), np.nan, labels[:, 0]), flags
        )
    if task.kind == "multilabel":
        numeric = labels.dtype.kind in "biuf" and labels.shape[1:] == (len(classes),)
        if not numeric or not np.isin(labels, (0, 1)).all():
            raise VeilfedError(
                f"{place}: multi-label y must hold 0 or 1 in one column for each of the "
                f"{len(classes)} classes; it has shape {labels.shape}. Correct y or task.classes."
            )
        return labels.astype(np.float32), np.ones(len(labels), dtype=bool)
    if labels.size != len(labels):
        remedy = (
            "For several targets, give task.ranges."
            if task.kind == "regression"
            else "For one-hot rows give y.argmax(axis=1); for several classes at once, use kind = "
            '"multilabel", and for masks, kind = "segmentation".'
        )
        raise VeilfedError(
            f"{place}: y has shape {labels.shape}, but {task.kind} takes one label a record. "
            + remedy
        )
    labels = labels.reshape(-1)
    numeric = labels.dtype.kind in "biuf"
    if has_numeric_label(task):
        if not numeric:
            raise VeilfedError(f"{place}: y holds text, but the task needs numbers. Convert it.")
        return _from_numbers(as_written(labels), task, counts)
    # Numbers cannot be the names of such classes, so they are positions among them.
    positional = all(isinstance(comparable(name), str) for name in classes)
    if labels.dtype == object:
        names = dict(enumerate(classes if positional else []))
        labels = np.array([names.get(label, label) for label in labels], dtype=object)
        labels = np.array(list(map(cell_text, labels)), dtype=StringDType())
    elif numeric and positional:
        classes = list(range(len(classes)))
    different, codes = np.unique(labels, return_inverse=True)

    def describe(at: int) -> str:
        return f"{place}, y[{np.argmax(codes == at)}]: {quoted(different[at])}"

    found = _find(Cells(map(cell_text, different)), classes, task, describe)[codes]
    return found, found != MISSING


def _side_by_side(each: list[Targets]) -> Targets:
    """A record that lacks one of its targets has no label."""
    columns, flags = zip(*each, strict=True)
    return np.column_stack(columns), np.all(flags, axis=0)


def mask_positions(masks: np.ndarray, task: TaskPlan, place: str) -> np.ndarray:
    if masks.dtype.kind not in "biuf" or masks.ndim < 3:
        raise VeilfedError(
            f"{place}: y has shape {masks.shape} and type {masks.dtype}, but segmentation takes a "
            "mask of numbers for each image."
        )
    values = mask_values(task)
    order, rising = np.argsort(values).astype(np.uint8), np.sort(values)

    def as_positions(part: np.ndarray) -> np.ndarray:
        part = part[:, 0] if part.ndim > 3 and part.shape[1] == 1 else part
        found = np.searchsorted(rising[:-1], part)
        if (strays := rising[found] != part).any():
            raise VeilfedError(
                f"{place}: a mask holds {float(part[strays][0]):g}, and the plan's classes "
                f"stand for {listing(values)}. Give task.classes one name or value for each, with "
                "the background first."
            )
        return order[found]

    return gathered(map(as_positions, blocks(masks)))


def array_ids(ids: np.ndarray, task: TaskPlan, place: str) -> Cells:
    for value in ids if task.id_matching == "exact" and ids.dtype.kind in "fO" else ():
        check_code(value, place)
    return Cells(map(cell_text, ids if ids.dtype.kind == "f" else ids.tolist()))


def person_codes(
    ids: Cells, task: TaskPlan, describe: Describe, counts: Counter[str]
) -> np.ndarray:
    """One integer a person, in the order in which they first appear."""
    texts, codes = ids.distinct
    order = np.argsort(np.unique(codes, return_index=True)[1])
    different, codes = [texts[at] for at in order.tolist()], np.argsort(order)[codes]
    for at, cell in enumerate(different):
        if is_missing(cell):
            raise VeilfedError(
                f"{describe(int(np.argmax(codes == at)))} names no person. Privacy per person "
                "needs an id in every row: fill it in or remove the row."
            )
    seen: dict[str | float, int] = {}
    loose = [seen.setdefault(comparable(cell), len(seen)) for cell in different]
    if task.id_matching == "loose":
        return np.array(loose)[codes]
    if len(seen) < len(different):
        second = int(np.argmax(np.array(loose) != np.arange(len(loose))))
        counts[
            f"ids that differ from another only as {quoted(different[second])} does from "
            f"{quoted(different[loose[second]])} (taken as two persons; one person with two ids "
            'is less protected, so correct them or set task.id_matching = "loose")'
        ] += len(different) - len(seen)
    return codes


def _find(cells: Cells, classes: list[Value], task: TaskPlan, describe: Describe) -> np.ndarray:
    found = positions(cells, classes, task.missing).astype(np.int64)
    if task.other_labels == "skip":
        return np.maximum(found, MISSING)
    if (found == UNKNOWN).any():
        raise VeilfedError(
            f"{describe(int(np.argmax(found == UNKNOWN)))} is not one of the plan's classes "
            f"({listing(classes)}). Correct the label, add it to task.classes, or leave such "
            'records out with task.other_labels = "skip".'
        )
    return found


def _from_numbers(labels: np.ndarray, task: TaskPlan, counts: Counter[str]) -> Targets:
    labelled = np.isfinite(labels) & ~np.isin(labels, _codes(task))
    if task.range is None:
        return np.searchsorted(task.thresholds or [], labels, side="left"), labelled
    outside = labelled & ((labels < task.range[0]) | (labels > task.range[1]))
    counts["with a label outside task.range (clamped in training)"] += int(outside.sum())
    return Regression(task).scaled(labels), labelled


def _codes(task: TaskPlan) -> list[Value]:
    return [code for code in task.missing if not isinstance(code, str)]


def _events(cells: Cells, task: TaskPlan, describe: Describe) -> np.ndarray:
    values = list(task.event_values or (0, 1))
    found = positions(cells, values, task.missing)
    if task.other_labels == "refuse" and (found == UNKNOWN).any():
        raise VeilfedError(
            f"{describe(int(np.argmax(found == UNKNOWN)))} is neither {quoted(values[0])} for a "
            f"censored record nor {quoted(values[1])} for an event. Correct it, or state the two "
            "values, such as task.event_values = [1, 2]."
        )
    return found


def _follow_up(times: np.ndarray, events: np.ndarray) -> Targets:
    """A negative time counts as missing."""
    labelled = np.isfinite(times) & (times >= 0) & (events >= 0)
    return np.column_stack([times.clip(0, 1e30), events]).astype(np.float32), labelled


def _flags(table: Table, name: str, task: TaskPlan) -> np.ndarray:
    found = positions(table.text(name), [0, 1])
    if task.other_labels == "skip":
        return np.maximum(found, MISSING)
    if (found == UNKNOWN).any():
        raise VeilfedError(
            f"{table.describe(name, int(np.argmax(found == UNKNOWN)))} does not say whether the "
            "class applies. Write 1 or 0, yes or no, or true or false."
        )
    return found


def _from_lists(cells: Cells, task: TaskPlan, describe: Describe) -> Targets:
    """Cells such as "cough|fever". An empty one means that no class applies."""
    classes = task.classes or []
    different, codes = cells.distinct
    lists = [_CLASS_SEPARATOR.split(cell) for cell in different]
    owners = np.repeat(np.arange(len(lists)), [len(parts) for parts in lists])
    found = _find(
        Cells(part for parts in lists for part in parts),
        classes,
        task,
        lambda at: describe(int(np.argmax(codes == owners[at]))),
    )
    flags = np.zeros((len(lists), len(classes)), dtype=np.float32)
    flags[owners[found >= 0], found[found >= 0]] = 1
    empty = np.array(
        [not is_missing(cell) or comparable(cell) in ("", "none") for cell in different]
    )
    empty &= positions(Cells(different), task.missing) < 0
    return flags[codes], (empty | flags.any(axis=1))[codes]
