"""Draft a plan from a public or synthetic sample of a table, or from a data dictionary."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError

from veilfed.data.cells import is_missing
from veilfed.data.column_draft import (
    MAX_NUMBER,
    gap_notes,
    outward_range,
    propose_column,
    read_quantity,
)
from veilfed.data.column_sample import ColumnSample, names_persons
from veilfed.data.dictionary import draft_from_dictionary
from veilfed.data.numbers import NumberReader, marks_in
from veilfed.data.plan_text import BY_ID, NO_ID, Proposal, left_out, plan_text
from veilfed.data.table import FileLayout, Table
from veilfed.data.table_files import is_table_folder, read_table
from veilfed.data.typed_files import read_frame
from veilfed.errors import VeilfedError
from veilfed.plan.loading import describe_error
from veilfed.plan.simulation import DEFAULT_SITES
from veilfed.plan.task import FileKeys, comparable
from veilfed.text import count

LEAST_RECORDS = 20
# A numeric label with more whole values than this is a quantity.
MAX_NUMBERED_CLASSES = 20
# Two classes get a decision threshold when one is below this share of the other.
UNBALANCED = 0.4
# A threshold at the rare class's own rate gives the best balanced accuracy, but the peak is flat.
# Odds this much stricter keep nearly all of it, and raise the accuracy.
COMMON_CLASS_BONUS = 1.4

_NO_AND_YES = {"no", "yes", "n", "y", "false", "true", "negative", "positive", "-", "+"}
_PREFACE = """\
# Drafted from a sample. Every party to a run reads this plan, so the sample must be public or
# synthetic. Check each range and list against what the sites' records can hold: a number outside
# its range is clamped, and a category that is not listed counts as missing.
"""

Kind = Literal["classification", "regression"]


def draft_plan(
    sample: Any,
    label: str,
    kind: Kind | None = None,
    header: Sequence[str] | None = None,
    decimal: Literal[".", ","] | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> str:
    """The text of a plan that simulates on the sample as it is, or that a dictionary describes.

    `sample` is a file or a pandas data frame. A plan cannot name a frame, so give it to `simulate`
    again, as `data`.
    """
    path = None if hasattr(sample, "columns") and hasattr(sample, "iloc") else _table_path(sample)
    given = {"decimal": decimal, "sheet": sheet, "separator": separator, "encoding": encoding}
    stated = {
        key: value for key, value in {"header": header and list(header), **given}.items() if value
    }
    try:
        FileKeys.model_validate(stated)
    except ValidationError as error:
        raise VeilfedError(describe_error(error, FileKeys)) from None
    label = str(label)
    layout = FileLayout([label], header, sheet, True, separator, encoding)
    if path and header is None and (text := draft_from_dictionary(path, label, kind, layout)):
        return text
    if path:
        table = read_table(path, layout, decimal)
    else:
        table = replace(read_frame(sample, layout), decimal=decimal)
    labels = ColumnSample(table, label, is_label=True)
    table.text(label)
    label_notes = gap_notes(labels, "class") if not labels.numeric else []
    if unlabelled := int((labels.codes < 0).sum()):
        label_notes.append(f"{count(unlabelled, 'row')} of the sample lack it, and are left out")
        table = table.select(np.flatnonzero(labels.codes >= 0))
    if len(table) < LEAST_RECORDS:
        raise VeilfedError(
            f"{table.place} has {len(table)} records with a value in {label!r}. "
            f"A draft needs at least {LEAST_RECORDS}."
        )
    samples = {name: ColumnSample(table, name, is_label=name == label) for name in table.columns}
    target = samples.pop(label)
    person = _repeated_id(table, list(samples.values()))
    for each in (target, *samples.values()):
        each.persons = person.codes if person else None
    numbers = _number_reader(table, [target, *samples.values()])

    keys, notes = _target(target, kind, numbers)
    notes["label"], notes["id"] = label_notes + notes.get("label", []), [NO_ID]
    if person:
        keys["id"] = samples.pop(person.name).name
        notes["id"] = [BY_ID]
    units = len(person.counts) if person else len(table)
    simulation: dict[str, Any] = {"data": str(path.absolute())} if path else {}
    simulation["sites"] = min(DEFAULT_SITES, max(2, units // 4))
    columns = _columns(samples, target, numbers)
    return plan_text(table.place, _PREFACE, keys | stated, notes, columns, simulation)


def _table_path(sample: Any) -> Path:
    name = f"The sample, of type {type(sample).__name__},"
    if isinstance(sample, str | os.PathLike):
        path, name = Path(sample), str(sample)
        is_folder = os.path.isdir(path) and not is_table_folder(path)  # noqa: PTH112
        if not is_folder and path.suffix.lower() != ".npz":
            return path
    raise VeilfedError(
        f"{name} is not a table's file or a pandas data frame. Arrays and image folders need no "
        "draft: under [task], a plan lists only their classes."
    )


def _number_reader(table: Table, samples: list[ColumnSample]) -> NumberReader:
    """Where columns differ in their decimal marks, each input gets its own."""
    numeric = [each for each in samples if each.numeric and not (each.id_like or each.is_date)]
    marks: dict[str, str | None] = {each.name: None for each in numeric}
    if table.decimal == "," or any(each.plain is None for each in numeric):
        shown = {each.name: marks_in(each.cells) for each in numeric}
        if len(set(table.decimal or "").union(*shown.values())) > 1:
            inputs = (each.name for each in numeric if not each.is_label)
            marks |= {name: min(shown[name]) for name in inputs if len(shown[name]) == 1}
    return NumberReader(table, marks)


def _repeated_id(table: Table, samples: list[ColumnSample]) -> ColumnSample | None:
    # Where a column names persons, other ids stand for things such as visits or products.
    if ids := [each for each in samples if each.named_as_id and names_persons(each.name)]:
        repeated = [each for each in ids if each.counts.max() > 1]
    else:
        repeated = [each for each in samples if each.may_name_persons]
    if not repeated:
        return None
    chosen = max(repeated, key=lambda each: len(each.counts))
    different, codes = chosen.cells.distinct
    gaps = np.array(list(map(is_missing, different)))[codes]
    if gaps.any():
        raise VeilfedError(
            f"{table.describe(chosen.name, int(gaps.argmax()))} names no person, though the "
            "column looks like a repeated person id. Fill it in or remove the row."
        )
    return chosen


def _target(
    sample: ColumnSample, kind: Kind | None, numbers: NumberReader
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The label's keys, and the notes on them."""
    if len(sample.values) < 2:
        raise VeilfedError(
            f"{sample.table.place}: column {sample.name!r} has one value throughout, so there is "
            "nothing to predict. Choose another label or a fuller sample."
        )
    if kind is None and (classes := _listed_classes(sample)):
        listed: dict[str, Any] = {"kind": "multilabel", "label": sample.name, "classes": classes}
        listed |= {} if sample.common.all() else {"other_labels": "skip"}
        return listed, {}
    if kind is None:
        few = sample.numeric and len(sample.values) <= MAX_NUMBERED_CLASSES
        coded = sample.is_padded or (
            few and (sample.words.any() or not np.any(np.nan_to_num(numbers.read(sample.name)) % 1))
        )
        kind = "regression" if sample.numeric and not coded else "classification"
    keys: dict[str, Any] = {"kind": kind, "label": sample.name}
    notes: dict[str, list[str]] = {}
    if kind == "regression":
        values, codes, notes["label"] = read_quantity(sample, numbers, [])
        if codes:
            keys["missing"], notes["missing"] = codes, ["taken for a missing label"]
        values = values[np.abs(values) < MAX_NUMBER]
        if not len(values) or np.ptp(values) < 1 / MAX_NUMBER:
            raise VeilfedError(
                f"Column {sample.name!r} has no spread of numbers. Choose another label."
            )
        keys["range"] = outward_range(values)
    else:
        # Without its second class a binary label cannot be learnt, however rare that is.
        chosen = sample.common | (len(sample.values) == 2)
        if chosen.sum() < 2 or 2 * sample.counts[chosen].sum() < sample.counts.sum():
            raise VeilfedError(
                f"{sample.table.place}: the values of {sample.name!r} are too rare to be classes. "
                "Choose another label, a larger sample or, for a quantity, --kind regression."
            )
        counts = sample.listed(chosen)
        keys["classes"] = list(counts)
        if not chosen.all():
            keys["other_labels"] = "skip"
            notes["other_labels"] = ["the sample has rarer labels, which are not named here"]
        if len(counts) == 2 and min(counts.values()) < UNBALANCED * max(counts.values()):
            # The second class is the outcome. Only numbers, no and yes say which that is.
            if all(isinstance(c, str) and c.casefold() not in _NO_AND_YES for c in counts):
                keys["classes"] = sorted(counts, key=counts.__getitem__, reverse=True)
            keys["decision_threshold"] = _threshold(*(counts[name] for name in keys["classes"]))
            notes["decision_threshold"] = [
                f"the answer is {keys['classes'][1]!r} from this chance of it on"
            ]
    return keys, notes


def _threshold(first: int, second: int) -> float:
    """Rounded to two figures of its distance from 0 or 1."""
    odds = COMMON_CLASS_BONUS * min(first, second) / max(first, second)
    rare = float(f"{odds / (1 + odds):.2g}")
    return rare if second < first else round(1 - rare, 12)


def _listed_classes(sample: ColumnSample) -> list[str]:
    """The classes in labels such as "cough|fever", provided that one of them also stands alone."""
    cells = [str(value).split("|") for value in sample.listed(sample.common)]
    joined = {comparable(part) for parts in cells if len(parts) > 1 for part in parts}
    if not any(len(parts) == 1 and comparable(parts[0]) in joined for parts in cells):
        return []
    names = {comparable(part): part.strip() for parts in cells for part in parts if part.strip()}
    return sorted(names.values())


def _columns(
    samples: dict[str, ColumnSample], label: ColumnSample, numbers: NumberReader
) -> dict[str, Proposal]:
    proposals = {name: propose_column(each, label, numbers) for name, each in samples.items()}
    texts = [name for name, sample in samples.items() if sample.free_text]
    if texts and not any(keys for keys, _ in proposals.values()):
        longest = max(texts, key=lambda name: sum(map(len, samples[name].first_values)))
        proposals[longest] = Proposal({"text": True}, [])
    for name, times in Counter(map(str.strip, label.table.names)).items():
        if not name:
            proposals[name] = left_out(f"stands for {count(times, 'column')} with no name")
        elif times > 1:
            proposals[name] = left_out(f"is the name of {times} columns. Rename all but one")
    return proposals
