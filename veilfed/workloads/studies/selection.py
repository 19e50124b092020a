"""Which rows a `where` selects. It is checked against the plan, so no row can fail it."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from veilfed.data.records import Records
from veilfed.data.table import listing
from veilfed.errors import VeilfedError
from veilfed.plan.as_study import invertible
from veilfed.plan.plan import Plan
from veilfed.plan.task import TaskPlan, Value
from veilfed.plan.where import ColumnName, ColumnTest, Condition, columns_in, parse_where
from veilfed.workloads.studies.columns import (
    Categories,
    Numbers,
    Reader,
    column_named,
    readable_columns,
)

# As in SQL, a comparison with a missing value is neither true nor false. With that as 0.5, `and`
# is the least of its parts, `or` the greatest, and `not` the rest of 1.
UNKNOWN = 0.5

Columns = Mapping[str, Categories | Numbers]
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def selector(where: str | None, columns: Columns) -> Callable[[Records], np.ndarray]:
    """Gives a flag for each row."""
    if where is None:
        return lambda records: np.ones(len(records), bool)
    truth = _truth(parse_where(where), columns)
    return lambda records: truth(records) == 1


class RowFilter:
    """A plan's [filter]. A model's inputs cannot be read back, so it has its own `task`.

    Records that are encoded with that are the plan's own, row for row.
    """

    def __init__(self, plan: Plan) -> None:
        assert plan.filter
        task, where = plan.task, plan.filter.where
        if not task.columns:
            raise VeilfedError("where needs a table, and this plan's records are arrays.")
        known = plan.filter.columns | task.columns
        columns = {n: c for n, c in known.items() if n not in task.label_columns and not c.text}
        if (named := set(columns_in(parse_where(where)))) <= columns.keys():
            columns = {name: column for name, column in columns.items() if name in named}
        if task.id in columns or not columns:
            raise VeilfedError("where needs a column of numbers or categories, other than the id.")
        self.task = invertible(task.model_copy(update={"columns": columns}))
        self.selects = selector(where, readable_columns(self.task))


def filtered(plan: Plan, load: Callable[[TaskPlan], Records]) -> Records:
    records = load(plan.task)
    if plan.filter is None:
        return records
    rows = RowFilter(plan)
    return records.select_rows(rows.selects(load(rows.task)))


def _truth(condition: Condition, columns: Columns) -> Reader:
    if isinstance(condition, ColumnTest):
        return _test(condition, columns)
    parts = [_truth(part, columns) for part in condition.parts]
    if condition.operator == "not":
        return lambda records: 1 - parts[0](records)
    join = np.minimum if condition.operator == "and" else np.maximum
    return lambda records: reduce(join, (part(records) for part in parts))


def _test(test: ColumnTest, columns: Columns) -> Reader:
    name, column = test.column, column_named(columns, test.column, "where")
    if test.operator == "missing":
        return lambda records: column.is_missing(records).astype(np.float64)
    by_value = not any(isinstance(other, ColumnName) for other in test.others)
    if isinstance(column, Categories) and by_value and test.operator in ("==", "!=", "in"):
        truths = np.zeros(len(column.values) + 1)
        for value in test.others:
            assert not isinstance(value, ColumnName)
            truths[column.position_of(value, f"where compares {name!r} with")] = 1
        truths = 1 - truths if test.operator == "!=" else truths
        truths[-1] = UNKNOWN
        return lambda records: truths[column.read(records)]
    rights = [_numbers(other, columns, name) for other in test.others]
    left, compare = _numbers(ColumnName(name), columns, name), _COMPARISONS.get(test.operator)

    def truth(records: Records) -> np.ndarray:
        own, others = left(records), [right(records) for right in rights]
        holds = compare(own, others[0]) if compare else np.isin(own, others)
        return np.where(np.isnan(own) | np.isnan(others[0]), UNKNOWN, holds)

    return truth


def _numbers(operand: Value | ColumnName, columns: Columns, compared: str) -> Reader:
    if isinstance(operand, str):
        raise VeilfedError(
            f"where compares {compared!r} with the text {operand!r:.80}. Text goes with "
            "categories and ==, != or in. Write a number without quotes."
        )
    if not isinstance(operand, ColumnName):
        return lambda records: np.array(float(operand))
    if operand.name not in columns and operand.name != compared:
        raise VeilfedError(
            f"where compares {compared!r} with {operand.name!r}, which is not a column. "
            f"Put text in quotes, as in {compared} == '{operand.name}'."
        )
    column = columns[operand.name]
    if isinstance(column, Categories) and not column.is_numeric:
        raise VeilfedError(
            f"where treats {operand.name!r} as a number, but its categories are "
            f"{listing(column.values)}. Test it with ==, != or in [...]."
        )
    return column.numbers
