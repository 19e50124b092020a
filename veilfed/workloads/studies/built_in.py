"""What the studies that a plan can name by a word have in common."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from veilfed.data.records import Records
from veilfed.data.table import listing
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.columns import (
    Categories,
    Numbers,
    Reader,
    column_named,
    made_up_records,
    readable_columns,
)
from veilfed.workloads.studies.study import Query, Study, Sum

SITES_CHANGED = (
    "The sums are not all from the same sites, as some dropped out or came back. Run it again."
)
# Pairs of categories of which the second is the event, in whichever order a plan lists them.
_NO_AND_YES = (
    ("0", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("alive", "dead"),
    ("censored", "event"),
    ("censored", "dead"),
)


class BuiltInStudy(Study):
    """Works on arrays: override `ask`, `contributions` and `result`.

    `result` gives "table", a list of rows, "notes", a list of sentences, and "declined", which is
    None or the reason for an empty table. A person's rows always come in one call of
    `contributions`, and are the same ones in every query.
    """

    def __init__(self, plan: Plan, sizes: Mapping[str, int], site: int = 0) -> None:
        super().__init__(plan)
        self.sizes, self.site = sizes, site
        self.columns = readable_columns(plan.task)

    def features(self, deployed: bool, module: Any) -> Callable[[Records], Records]:
        """They change nothing, but make one choice of a person's rows serve the whole run."""
        return lambda records: records

    def asks(self, query: Query) -> bool:
        """A query that does not fit must fail at every site alike, even at one with no rows."""
        try:
            with np.errstate(all="ignore"):
                rows = self.contributions(query, made_up_records(self.plan.task), _ignore)
        except Exception:
            return False
        if rows.cells is None:
            return rows.amounts.shape[1] == query.size
        return bool(rows.cells.max() < query.size)

    def column(self, name: str, key: str) -> Categories | Numbers:
        """`key` is the plan's key that names it, for the error."""
        return column_named(self.columns, name, key)

    def number(self, name: str, key: str) -> Numbers:
        if not isinstance(column := self.column(name, key), Numbers):
            raise VeilfedError(f"{key} names {name!r}, which needs a range = [low, high].")
        return column

    def category(self, name: str, key: str) -> Categories:
        """A number whose range is two whole values, such as [0, 1], also has categories."""
        column = self.column(name, key)
        if isinstance(column, Categories):
            return column
        if column.high - column.low != 1 or column.low % 1:
            raise VeilfedError(f"{key} names {name!r}, which needs categories = [...].")

        def position(records: Records) -> np.ndarray:
            above = np.rint(column.numbers(records) - column.low)
            return np.nan_to_num(above, nan=2).astype(np.int64)

        return Categories([int(column.low), int(column.high)], position)

    def event(self, name: str, key: str) -> tuple[Any, Reader]:
        """The value that stands for the event, and what reads it as 1, 0 or NaN if missing."""
        column = self.category(name, key)
        if len(column.values) != 2:
            raise VeilfedError(
                f"{key} names {name!r}, which needs two categories, with the event second. It has "
                f"{listing(column.values)}."
            )
        first, second = (str(value).lower().removesuffix(".0") for value in column.values)
        flags = np.array([1, 0, np.nan] if (second, first) in _NO_AND_YES else [0, 1, np.nan])
        return column.values[int(flags[1])], lambda records: flags[column.read(records)]


def built_in_study(name: str) -> type[BuiltInStudy]:
    """Each is in the file of its name, which is loaded only for a run that needs it."""
    family = "regression" if name in ("glm", "cox") else "descriptive"
    module = importlib.import_module(f"{__package__}.{family}.{name}")
    return getattr(module, name.title().replace("_", ""))


def declined(reason: str) -> dict[str, Any]:
    return {"table": [], "notes": [], "declined": reason}


def same_sites(sums: Sequence[Sum]) -> bool:
    return len({each.sites for each in sums}) <= 1


def bins_of(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """A bin holds its upper cut. Use this for cuts that come with a query: numpy starts each search
    where the last one ended, so among cuts that are out of order one row would move the next."""
    if (cuts[1:] < cuts[:-1]).any():
        raise ValueError("a query's cuts must rise")
    return np.searchsorted(cuts, values)


def person_means(values: np.ndarray, records: Records) -> np.ndarray:
    """For each row, the mean of `values` over its person's rows: what that person adds to a sum."""
    if records.owners is None:
        return values
    counts = np.bincount(records.owners).reshape(-1, *[1] * (values.ndim - 1))
    return (np.add.reduceat(values, records.unit_starts) / counts)[records.owners]


def _ignore(error: Exception) -> None:
    pass
