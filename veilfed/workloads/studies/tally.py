"""Tables of counts to which every row adds a bounded amount."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.workloads.studies.intervals import Noise

MAX_CELLS = 1_000_000

# For each row: the flat index of one cell of a table, and the amount to add there.
Entries = tuple[np.ndarray | int, np.ndarray | float]


@dataclass(frozen=True)
class Cells:
    """A row adds to exactly one cell of a table, and at most `bound` in either direction."""

    shape: tuple[int, ...]
    bound: float = 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Tally(ABC):
    """A set of tables, end to end in one vector. Privacy rests on `count` and `sensitivity`."""

    def __init__(self, tables: list[Cells]) -> None:
        self.tables = tables
        self.size = sum(table.size for table in tables)
        if self.size > MAX_CELLS:
            raise VeilfedError(
                f"These statistics have {self.size:,} cells, and the limit is {MAX_CELLS:,}. "
                "Ask for fewer columns, bins or subgroups."
            )
        # How far one row, or the mean of one person's rows, can move the vector.
        self.sensitivity = math.hypot(*(table.bound for table in tables))

    @abstractmethod
    def entries(self, records: Records) -> Iterator[Entries]:
        """What the rows add to each table, in the tables' order. No row may depend on another."""

    @abstractmethod
    def summarise(self, tables: list[np.ndarray], noise: Noise) -> Mapping[str, Any]:
        """Estimates from the noised tables."""

    def count(self, records: Records) -> np.ndarray:
        """The exact tables. Each person counts as one, spread evenly over their rows."""
        owners, rows = records.owners, len(records)
        mass = np.ones(rows) if owners is None else 1 / np.bincount(owners)[owners]
        counted = []
        for table, (cells, amounts) in zip(self.tables, self.entries(records), strict=True):
            # Bounded here, so that no model output or odd cell can break the sensitivity.
            amounts = np.clip(np.nan_to_num(amounts), -table.bound, table.bound)
            counted.append(np.bincount(np.broadcast_to(cells, rows), mass * amounts, table.size))
        return np.concatenate(counted)

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        parts = np.split(vector, np.cumsum([table.size for table in self.tables[:-1]], dtype=int))
        return [part.reshape(table.shape) for part, table in zip(parts, self.tables, strict=True)]
