"""From a file, a folder or a Python object to encoded records.

Errors and counts from here quote or count records. They are for the site's own operator, and
never travel.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from veilfed.data.arrays import Arrays, read_memory, read_npz
from veilfed.data.column import Cells
from veilfed.data.dense_tasks import mask_shape, next_tokens
from veilfed.data.features import encode_inputs
from veilfed.data.image_folders import read_images, suffix_of
from veilfed.data.inspection import column_lines
from veilfed.data.labels import (
    array_ids,
    array_targets,
    numeric_labels,
    person_codes,
    refuse_skipped_records,
    table_targets,
)
from veilfed.data.numbers import NumberReader
from veilfed.data.records import Inputs, Records, map_inputs, shape_of
from veilfed.data.table import FileLayout, Table, listing, quoted
from veilfed.data.table_files import is_table_folder, read_table, refuse_other_formats
from veilfed.data.tasks import task_for
from veilfed.data.typed_files import read_frame
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan, comparable

logger = logging.getLogger(__name__)

Source = Any
"""A path, a pandas data frame, (x, y) arrays, or a torch Dataset of (x, y) items."""
OnLine = Callable[[str], None]
"""Told how each of a table's columns was read."""


def load_records(
    source: Source, task: TaskPlan, folder: Path = Path(), on_line: OnLine | None = None
) -> Records:
    """Encode labelled records. `folder` is the plan's, where a tokenizer's files may lie."""
    return load_grouped(source, task, None, folder, on_line)[0]


def load_grouped(
    source: Source,
    task: TaskPlan,
    column: str | None,
    folder: Path = Path(),
    on_line: OnLine | None = None,
) -> tuple[Records, Cells | None]:
    """The records, and each one's cell in `column`."""
    counts: Counter[str] = Counter()
    wanted = [*task.columns, *task.label_columns, *([task.id] if task.id else [])]
    if column:
        alike = [name for name in wanted if comparable(name) == comparable(column)]
        column = column if column in alike or not alike else alike[0]
        wanted.append(column)
    data = _read(source, task, wanted, counts)
    if isinstance(data, Table):
        refuse_skipped_records(data, task)
        numbers = _number_reader(data, task, numeric_labels(task))
        targets, labelled = table_targets(data, task, numbers, counts)
        inputs = encode_inputs(data, task, numbers, folder, counts)
        counts += numbers.counts
        for line in column_lines(data, task, numbers, targets[labelled]) if on_line else ():
            on_line(line)  # type: ignore[misc]
        targets = targets if (own := next_tokens(task, inputs)) is None else own
    else:
        inputs = _array_inputs(data, task, counts)
        if data.labels is None:
            raise VeilfedError(f"{data.place} has no labels. {_where_labels_go(source)}")
        if column:
            raise VeilfedError(f"{data.place} is not a table, so it has no column {column!r}.")
        if task.is_dense and data.are_encoded:
            targets, labelled = data.labels, np.ones(len(data.labels), bool)
        else:
            targets, labelled = array_targets(data.labels, task, data.place, counts)
        if task.is_dense and targets.shape[1:] != mask_shape(shape_of(inputs)):
            raise VeilfedError(
                f"{data.place} has images of shape {shape_of(inputs)} and masks of shape "
                f"{targets.shape[1:]}. Give each mask its image's height and width, with a class "
                "at each pixel."
            )
    rows = np.flatnonzero(labelled)
    if not len(rows):
        raise VeilfedError(
            f"{data.place} has no record with a label. Fill in the label column or, for images, "
            "put them in one subfolder for each class."
        )
    counts["without a label of the plan (left out)"] += len(labelled) - len(rows)
    persons = persons_in(data, task, rows, counts)
    if persons is not None:
        order = np.argsort(persons, kind="stable")
        rows, persons = rows[order], persons[order]
    if persons is not None or len(rows) < len(labelled):
        inputs, targets = map_inputs(lambda array: array[rows], inputs), targets[rows]
    report_counts(data.place, counts)
    cells = data.text(column).take(rows) if column and isinstance(data, Table) else None
    return Records(inputs, targets, persons), cells


def load_inputs(source: Source, task: TaskPlan, folder: Path = Path(), warn: bool = True) -> Inputs:
    """Encode records for prediction: all of them, in the source's order, with no need of labels."""
    return load_named_inputs(source, task, folder, warn)[0]


def load_named_inputs(
    source: Source, task: TaskPlan, folder: Path = Path(), warn: bool = True
) -> tuple[Inputs, dict[str, np.ndarray]]:
    """With columns that say which file and slice each record is, if they come from images."""
    counts: Counter[str] = Counter()
    data = _read(source, task, list(task.columns), counts, labelled=False)
    if isinstance(data, Table):
        numbers = _number_reader(data, task, [])
        inputs = encode_inputs(data, task, numbers, folder, counts)
        counts += numbers.counts
    else:
        inputs = _array_inputs(data, task, counts)
    if warn:
        report_counts(data.place, counts)
    return inputs, {} if isinstance(data, Table) else data.origins


def _read(
    source: Source, task: TaskPlan, wanted: list[str], counts: Counter[str], labelled: bool = True
) -> Table | Arrays:
    wanted = list(dict.fromkeys(wanted))
    codes = [name for name, column in task.columns.items() if not column.range]
    codes += [name for name in task.label_columns if name not in numeric_labels(task)]
    codes += [task.id] if task.id and task.id_matching == "exact" else []
    codes = sorted(set(codes) & set(wanted))
    layout = FileLayout(
        wanted,
        task.header,
        task.sheet,
        separator=task.separator,
        encoding=task.encoding,
        has_ids=bool(task.id),
        codes=codes,
        unlabelled=not task.label_columns,
    )
    if not isinstance(source, str | os.PathLike):
        # A model that was trained on (frame, y) takes a frame as an array, too.
        if not hasattr(source, "iloc") or (task.shape is not None and not task.columns):
            return read_memory(_in_plans_order(source, task), task.max_length, counts)
        _need_columns(task, "The data frame")
        return replace(read_frame(source, layout), decimal=task.decimal)
    path = Path(source)
    # os.path, unlike pathlib, answers False for a name that is too long or not permitted.
    if not os.path.exists(path):  # noqa: PTH110
        raise VeilfedError(
            f"There is no data at {path}. Check the path; one in a plan is relative to the plan."
        )
    is_folder = path.is_dir() and not (task.columns and is_table_folder(path))
    if is_folder or suffix_of(path):
        return read_images(path, task, counts, labelled)
    if path.suffix.lower() == ".npz":
        return read_npz(path, task.id, task.max_length, counts)
    refuse_other_formats(path)
    _need_columns(task, str(path))
    table = read_table(path, layout, task.decimal)
    if unknown := [name for name in table.unmapped if name not in (*task.label_columns, task.id)]:
        logger.warning("%s maps columns that the plan does not have: %s.", path, listing(unknown))
    return table


def _in_plans_order(source: Source, task: TaskPlan) -> Source:
    """A frame of several targets is read by its columns' names, if they are the plan's."""
    if not (task.ranges and isinstance(source, tuple) and len(source) > 1):
        return source
    x, y, *ids = source
    names = {comparable(name): name for name in getattr(y, "columns", ())}
    if names.keys() != set(map(comparable, task.ranges)):
        return source
    return (x, y[[names[comparable(name)] for name in task.ranges]], *ids)


def _where_labels_go(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return "Give them as y, beside the inputs x."
    return (
        "Give a tuple (x, y), or a Dataset whose items are such tuples. A list or dict of those "
        "has one for each site."
    )


def _need_columns(task: TaskPlan, place: str) -> None:
    if not task.columns:
        raise VeilfedError(
            f"{place} is a table, but the plan lists no inputs under [task.columns]. "
            "`veilfed init` drafts them from a public sample."
        )


def _number_reader(table: Table, task: TaskPlan, labels: list[str]) -> NumberReader:
    marks = {name: column.decimal for name, column in task.columns.items() if column.range}
    marks |= dict.fromkeys(labels)
    for name, mapped in table.mapped.items():
        if name not in marks and (mapped.scale, mapped.offset) != (1, 0):
            raise VeilfedError(f"The mapping scales {name!r}, which is no number in the plan.")
    return NumberReader(table, marks)


def _array_inputs(data: Arrays, task: TaskPlan, counts: Counter[str]) -> Inputs:
    if task.columns:
        raise VeilfedError(
            f"{data.place} is not a table, but the plan lists [task.columns]. "
            "Give a table, or remove them."
        )
    inputs = data.model_inputs(counts)
    if task.shape is not None and shape_of(inputs) != task_for(task).input_shape:
        raise VeilfedError(
            f"{data.place} has records of shape {shape_of(inputs)}, where the plan's are "
            f"{task.shape}. Reshape the data or correct task.shape."
        )
    return inputs


def persons_in(
    data: Table | Arrays, task: TaskPlan, rows: np.ndarray, counts: Counter[str]
) -> np.ndarray | None:
    if isinstance(data, Table):
        if (name := task.id) is None:
            return None
        ids = data.text(name).take(rows)
        return person_codes(ids, task, lambda at: data.describe(name, rows[at]), counts)
    if task.id is None and data.ids is None:
        return None
    if task.id is None:
        raise VeilfedError(
            f"{data.place} has a third part after x and y. If it holds person ids, set task.id to "
            "any name, so that privacy is per person; otherwise leave it out."
        )
    if data.ids is None or data.ids.size != len(data.ids):
        raise VeilfedError(
            f"{data.place} does not give one person id a record, which task.id asks for. Add an "
            f"array {task.id!r} to an .npz file, give (x, y, ids) from Python, or put each "
            "person's images in a folder of their own."
        )
    ids = data.ids.reshape(-1)[rows]
    return person_codes(
        array_ids(ids, task, data.place),
        task,
        lambda at: f"{data.place}, id {rows[at]}: {quoted(ids[at])}",
        counts,
    )


def report_counts(place: str, counts: Counter[str]) -> None:
    if found := [f"{count:,} {what}" for what, count in counts.items() if count]:
        logger.warning("%s: %s. These counts stay at this site.", place, "; ".join(found))
