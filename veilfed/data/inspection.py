"""How each column of a site's table was read, and what looks wrong. For the site's eyes only."""

from collections.abc import Iterator

import numpy as np

from veilfed.data.cells import MISSING, UNKNOWN, positions
from veilfed.data.numbers import NumberReader
from veilfed.data.table import Table, listing, quoted
from veilfed.plan.task import Column, TaskPlan
from veilfed.text import count

# Shares of a column from which its gaps, or its numbers outside the range, look wrong.
MANY_MISSING, MANY_OUTSIDE = 0.5, 0.05
# Numbers look as if in another unit if nearly all of them fit in this share of the range.
NARROW = 0.02
MOST_SHOWN = 8
WARNING = "LOOKS WRONG"

Findings = tuple[str, list[str]]
"""How a column was read, and the doubts about it."""


def column_lines(
    table: Table, task: TaskPlan, numbers: NumberReader, targets: np.ndarray
) -> Iterator[str]:
    """`targets` are those of the rows that have a label."""
    found = (
        {task.label or "The labels": _label(task, targets, len(table))}
        if task.label_columns
        else {}
    )
    if task.id:
        sizes = np.bincount(table.columns[task.id].distinct[1])
        found[task.id] = (
            f"{len(sizes):,} different ids, with up to {count(int(sizes.max()), 'row')} each",
            [],
        )
    for name, column in task.columns.items():
        if column.range:
            found[name] = _numbers(numbers.read(name, column.missing, column.range), column)
        elif column.categories:
            found[name] = _categories(table, name, column)
        else:
            empty = np.mean([not text.strip() for text in table.columns[name].texts()])
            found[name] = f"text, {empty:.0%} empty", _too_many_gaps(float(empty))
    for name, (how, doubts) in found.items():
        mapped = table.mapped.get(name)
        source = f" (from {quoted(mapped.name)})" if mapped and mapped.name else ""
        if labels := table.columns[name].labels if name in table.columns else None:
            how += (
                f"; the file's labels are {listing([' = '.join(item) for item in labels.items()])}"
            )
        yield f"{name}{source}: {how}." + "".join(f" {WARNING}: {doubt}." for doubt in doubts)


def _label(task: TaskPlan, targets: np.ndarray, rows: int) -> Findings:
    unlabelled = 1 - len(targets) / rows
    doubts = ["many rows have no label, and are left out"] * (unlabelled >= MANY_OUTSIDE)
    how = f"the label, missing in {unlabelled:.0%}"
    if task.kind == "survival" and len(targets):
        how += (
            f"; median time {np.median(targets[:, 0]):g}, {targets[:, 1].mean():.0%} with the event"
        )
        doubts += ["no row has the event"] * (not targets[:, 1].any())
    if task.classes and len(targets):
        single = task.kind == "classification"
        counts = np.bincount(targets, minlength=len(task.classes)) if single else targets.sum(0)
        how += f"; {_shares(task.classes, counts / len(targets))}"
        doubts += ["all rows have one class"] * bool(single and np.count_nonzero(counts) == 1)
    return how, doubts


def _numbers(values: np.ndarray, column: Column) -> Findings:
    assert column.range
    known, (low, high) = values[~np.isnan(values)], column.range
    missing = 1 - len(known) / len(values)
    if not len(known):
        return "numbers", _too_many_gaps(missing)
    least, lower, median, upper, most = np.quantile(
        known, (0, 0.02, 0.5, 0.98, 1), method="nearest"
    )
    doubts, outside = _too_many_gaps(missing), np.mean((known < low) | (known > high))
    usual = column.typical or column.range
    if outside >= MANY_OUTSIDE:
        doubts.append(
            f"{outside:.0%} lie outside the plan's range of {low:g} to {high:g}. Check the unit, "
            "and any code for a missing value"
        )
    elif least == most:
        doubts.append("all values are the same")
    elif 0 < upper - lower < NARROW * (usual[1] - usual[0]) and not column.log:
        doubts.append(f"they fill little of {usual[0]:g} to {usual[1]:g}. Check the unit")
    return f"numbers from {least:g} to {most:g}, median {median:g}, {missing:.0%} missing", doubts


def _categories(table: Table, name: str, column: Column) -> Findings:
    cells, categories = table.columns[name], column.categories or []
    found = positions(cells, categories, column.missing)
    shares = np.bincount(found[found >= 0], minlength=len(categories)) / len(found)
    missing = float(np.mean(found < 0))
    doubts = _too_many_gaps(float(np.mean(found == MISSING))) if len(categories) > 1 else []
    if len(categories) > 1 and np.count_nonzero(shares) == 1:
        doubts.append("only one of its categories occurs")
    if len(rows := np.flatnonzero(found == UNKNOWN)):
        texts, codes = cells.take(rows).distinct
        common = [texts[at] for at in np.argsort(-np.bincount(codes), kind="stable")[:MOST_SHOWN]]
        doubts.append(
            f"{len(rows):,} cells are none of the plan's categories, and count as missing, such as "
            f"{listing(common)}. Map them to the plan's"
        )
    return f"{_shares(categories, shares)}, {missing:.0%} missing", doubts


def _shares(values: list, shares: np.ndarray) -> str:
    largest = sorted(np.argsort(-shares, kind="stable")[:MOST_SHOWN])
    shown = ", ".join(f"{quoted(values[at])} {shares[at]:.0%}" for at in largest)
    return shown + (f" and {len(values) - MOST_SHOWN:,} more" if len(values) > MOST_SHOWN else "")


def _too_many_gaps(share: float) -> list[str]:
    return [f"{share:.0%} of it is missing"] if share >= MANY_MISSING else []
