"""Draft a plan from a public or synthetic sample of a table."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from veilfed.data.cells import NumberReader, is_missing
from veilfed.data.column_draft import MAX_NUMBER, ColumnSample, outward_range, propose_column
from veilfed.data.table import FileLayout, Table
from veilfed.data.table_files import read_table
from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan
from veilfed.plan.simulation import DEFAULT_SITES
from veilfed.plan.task import comparable

LEAST_RECORDS = 20
# A numeric label with more whole values than this is a quantity.
MAX_NUMBERED_CLASSES = 20
# Classes are weighted when the rarest is below this share of the commonest.
UNBALANCED = 0.4
# Under clipping, weights in exact inverse to the counts call the rare class too often. On
# validation records, this much more for the others kept the balanced accuracy and raised accuracy.
COMMON_CLASS_BONUS = 1.4

_PREFACE = """\
# Drafted from a sample. Every party to a run reads this plan, so the sample must be public or
# synthetic. Check each range and list against what the sites' records can hold: a number outside
# its range is clamped, and a category that is not listed counts as missing.
"""

Kind = Literal["classification", "regression"]


def draft_plan(
    sample: Path | str,
    label: str,
    kind: Kind | None = None,
    header: Sequence[str] | None = None,
    decimal: Literal[".", ","] | None = None,
    sheet: str | None = None,
    separator: str | None = None,
) -> str:
    """The text of a plan that simulates on the sample as it is."""
    if not isinstance(sample, str | os.PathLike):
        raise VeilfedError("The sample must be a file, as the plan names it. Save it as CSV first.")
    sample = Path(sample)
    if os.path.isdir(sample) or sample.suffix.lower() == ".npz":  # noqa: PTH112
        raise VeilfedError(
            f"{sample} is not a table. Arrays and image folders need no draft: under [task], "
            "a plan lists only their classes."
        )
    table = read_table(
        sample, FileLayout([label], header, sheet, keep_all=True, separator=separator)
    )
    table = table.select(ColumnSample(table, label).codes >= 0)
    if len(table) < LEAST_RECORDS:
        raise VeilfedError(
            f"{sample} has {len(table)} records with a value in {label!r}. "
            f"A draft needs at least {LEAST_RECORDS}."
        )
    person = _repeated_id(table, label)
    persons = person.codes if person else None
    samples = {name: ColumnSample(table, name, persons) for name in table.columns}
    numeric = [name for name, each in samples.items() if each.numeric and not each.id_like]
    numbers = NumberReader(table, numeric, decimal)

    target, lines = _target(samples.pop(label), kind, numbers)
    stated = {"header": header and list(header), "decimal": decimal, "sheet": sheet}
    stated = {key: value for key, value in (stated | {"separator": separator}).items() if value}
    lines += [_line(key, value) for key, value in stated.items()]
    if person:
        lines += [
            "# These ids repeat, so the guarantee covers all rows of one id. Remove the line if",
            "# they do not stand for people.",
            _line("id", samples.pop(person.name).name),
        ]
    columns, column_lines = _columns(samples, numbers)
    load_plan({"task": target | stated | {"columns": columns}})
    units = len(person.values) if person else len(table)
    simulation = {"data": str(sample.absolute()), "sites": min(DEFAULT_SITES, max(2, units // 4))}
    tables = {
        "task": lines,
        "task.columns": column_lines,
        "privacy": [_line("epsilon", 3.0), _line("delta", 1e-5)],
        "simulation": [_line(key, value) for key, value in simulation.items()],
    }
    return _PREFACE + "".join(
        f"\n[{name}]\n" + "\n".join(body) + "\n" for name, body in tables.items()
    )


def _repeated_id(table: Table, label: str) -> ColumnSample | None:
    samples = [ColumnSample(table, name) for name in table.columns if name != label]
    ids = [each for each in samples if each.named_as_id]
    # Where a column names persons, other ids stand for things such as visits or products.
    ids = [each for each in ids if each.names_persons] or ids
    repeated = [each for each in ids if each.counts.max() > 1]
    if not repeated:
        return None
    chosen = max(repeated, key=lambda each: len(each.values))
    gaps = np.array([is_missing(cell) for cell in table.columns[chosen.name].tolist()])
    if gaps.any():
        raise VeilfedError(
            f"{table.describe(chosen.name, int(gaps.argmax()))} names no person, though the "
            "column looks like a repeated person id. Fill it in or remove the row."
        )
    return chosen


def _target(
    sample: ColumnSample, kind: Kind | None, numbers: NumberReader
) -> tuple[dict[str, Any], list[str]]:
    """The label's keys, and their lines in the plan."""
    if len(sample.values) < 2:
        raise VeilfedError(
            f"{sample.table.place}: column {sample.name!r} has one value throughout, so there is "
            "nothing to predict. Choose another label or a fuller sample."
        )
    if kind is None and (classes := _listed_classes(sample)):
        listed: dict[str, Any] = {"kind": "multilabel", "label": sample.name, "classes": classes}
        listed |= {} if sample.common.all() else {"other_labels": "skip"}
        return listed, [_line(key, value) for key, value in listed.items()]
    if kind is None:
        few = sample.numeric and len(sample.values) <= MAX_NUMBERED_CLASSES
        coded = few and (
            sample.words.any() or not np.any(np.nan_to_num(numbers.read(sample.name)) % 1)
        )
        kind = "regression" if sample.numeric and not coded else "classification"
    keys: dict[str, Any] = {"kind": kind, "label": sample.name}
    notes = {}
    if kind == "regression":
        values = numbers.read(sample.name)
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
            notes["other_labels"] = "the sample has rarer labels, which are not named here"
        least = min(counts.values())
        if least < UNBALANCED * max(counts.values()):
            weights = (min(1, COMMON_CLASS_BONUS * least / count) for count in counts.values())
            keys["class_weights"] = [float(f"{weight:.2g}") for weight in weights]
            notes["class_weights"] = "so that the model finds the rare outcome"
    return keys, [_line(key, value, notes.get(key)) for key, value in keys.items()]


def _listed_classes(sample: ColumnSample) -> list[str]:
    """The classes in labels such as "cough|fever", provided that one of them also stands alone."""
    cells = [str(value).split("|") for value in sample.listed(sample.common)]
    joined = {comparable(part) for parts in cells if len(parts) > 1 for part in parts}
    if not any(len(parts) == 1 and comparable(parts[0]) in joined for parts in cells):
        return []
    names = {comparable(part): part.strip() for parts in cells for part in parts if part.strip()}
    return sorted(names.values())


def _columns(
    samples: dict[str, ColumnSample], numbers: NumberReader
) -> tuple[dict[str, Any], list[str]]:
    proposals = {name: propose_column(sample, numbers) for name, sample in samples.items()}
    texts = [name for name, sample in samples.items() if sample.free_text]
    if texts and all(isinstance(proposal, str) for proposal in proposals.values()):
        longest = max(texts, key=lambda name: sum(map(len, samples[name].values)))
        proposals[longest] = {"text": True}
    columns = {name: keys for name, keys in proposals.items() if isinstance(keys, dict)}
    reasons = [f"{_key(name)} {why}" for name, why in proposals.items() if isinstance(why, str)]
    if not columns:
        raise VeilfedError(
            f"{numbers.table.place} has no column to learn from. Give a fuller sample. "
            + "".join(f"{reason}. " for reason in reasons[:10])
        )
    lines = [_line(name, keys) for name, keys in columns.items()]
    return columns, lines + [f"# Left out: {reason}." for reason in reasons]


# tomli-w writes no comments, and gives each column a table and each list item a line of its own.
def _line(key: str, value: Any, note: str | None = None) -> str:
    return f"{_key(key)} = {_toml(value)}" + (f"  # {note}" if note else "")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(_line(key, item) for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if isinstance(value, str):
        escaped = value.replace("\\", "\\\\").replace('"', '\\"')
        return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in escaped) + '"'
    return repr(value).lower()
