"""A study of one query: tables, in each of which a row adds to one cell."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.intervals import CONFIDENCE, CellNoise
from veilfed.workloads.studies.study import OnFailure, Query, Study, Sum

MAX_CELLS = 1_000_000

# For each row: the flat index of one cell of a table, and the amount to add there.
Entries = tuple[np.ndarray | int, np.ndarray | float]


@dataclass(frozen=True)
class NoisedCells:
    """A row adds to exactly one cell of a table, and at most `bound` in either direction."""

    shape: tuple[int, ...]
    bound: float = 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class CellLayout:
    """Tables that lie end to end in one vector."""

    def __init__(self, tables: Sequence[NoisedCells]) -> None:
        self.tables, self._starts = tables, np.cumsum([0, *(table.size for table in tables)])
        self.size = int(self._starts[-1])
        self.bound = math.hypot(*(table.bound for table in tables))
        if self.size > MAX_CELLS:
            raise VeilfedError(
                f"These statistics have {self.size:,} cells, and the limit is {MAX_CELLS:,}. "
                "Ask for fewer columns, bins or subgroups."
            )

    def rows(self, entries: Iterable[Entries], count: int) -> RowVectors:
        """From what `count` rows add to each table, in the tables' order."""
        amounts = np.empty((len(self.tables), count))
        cells = np.empty(amounts.shape, np.int64)
        for at, (cell, amount) in enumerate(entries):
            bound = self.tables[at].bound
            cells[at], amounts[at] = self._starts[at] + cell, np.clip(amount, -bound, bound)
        amounts[np.isnan(amounts)] = 0
        return RowVectors(amounts.T, cells.T)

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        parts = zip(np.split(values, self._starts[1:]), self.tables, strict=False)
        return [part.reshape(table.shape) for part, table in parts]


class Tally(Study, ABC):
    def __init__(self, plan: Plan, tables: list[NoisedCells]) -> None:
        super().__init__(plan)
        self.tables, self._layout = tables, CellLayout(tables)
        # One cell stays empty: the noise that a seed gives depends on the vector's length.
        self.query = Query(self._layout.size + 1, self._layout.bound)

    @abstractmethod
    def entries(self, records: Records) -> Iterator[Entries]:
        """What the rows add to each table, in the tables' order. No row may depend on another."""

    @abstractmethod
    def summarise(self, tables: list[np.ndarray], noise: CellNoise) -> Mapping[str, Any]:
        """Estimates from the noised tables."""

    def ask(self, sums: Sequence[Sum]) -> Query | None:
        return None if sums else self.query

    def asks(self, query: Query) -> bool:
        """Another size would drop rows by their last cell, and so count what nobody approved."""
        same_bound = math.isclose(query.bound, self.query.bound)
        return same_bound and (query.size, query.share) == (self.query.size, self.query.share)

    def width(self, query: Query) -> int:
        return len(self.tables)

    def contributions(self, query: Query, records: Records, on_failure: OnFailure) -> RowVectors:
        return self._layout.rows(self.entries(records), len(records))

    def result(self, sums: Sequence[Sum]) -> Mapping[str, Any]:
        tables = self._layout.split(sums[0].values)
        noise = {"noise_deviation": sums[0].noise, "confidence": CONFIDENCE}
        return {**noise, **self.summarise(tables, CellNoise(sums[0].noise))}
