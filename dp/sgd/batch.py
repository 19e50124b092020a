"""The records of one step, and their division into chunks of whole units."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Inputs = Tensor | dict[str, Tensor]


def map_inputs(change: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    if isinstance(inputs, dict):
        return {name: change(values) for name, values in inputs.items()}
    return change(inputs)


@dataclass(frozen=True)
class Batch:
    """Rows of records. A dict of inputs reaches the model as keyword arguments.

    A unit is one row or, with `owners` (sorted; each row's person), one person, whose gradient is
    the mean over their rows. `weights` lie in [0, 1] and apply after clipping; a person takes
    the mean of their rows' weights.
    """

    inputs: Inputs
    targets: Tensor
    owners: Tensor | None = None
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def rows(self, which: slice | Tensor | list[int]) -> "Batch":
        """The inputs and targets of some rows."""
        return Batch(map_inputs(lambda values: values[which], self.inputs), self.targets[which])

    def to(self, device: torch.device) -> "Batch":
        owners, weights = (
            None if part is None else part.to(device) for part in (self.owners, self.weights)
        )
        inputs = map_inputs(lambda values: values.to(device), self.inputs)
        return Batch(inputs, self.targets.to(device), owners, weights)


class Chunk(NamedTuple):
    """Whole units with equally many rows, each unit's rows side by side."""

    records: Batch
    units: int
    weights: Tensor | None

    @property
    def rows_per_unit(self) -> int:
        return len(self.records) // self.units

    def unit(self, index: int) -> "Chunk":
        rows = slice(index * self.rows_per_unit, (index + 1) * self.rows_per_unit)
        weights = None if self.weights is None else self.weights[index : index + 1]
        return Chunk(self.records.rows(rows), 1, weights)

    def padded(self, least_rows: int, multiple: int = 1) -> "Chunk":
        """Filled up with copies of the first unit that have no weight.

        No real row is left beyond the last whole multiple of rows.
        """
        wanted = max(least_rows, math.ceil(len(self.records) / multiple) * multiple)
        copies = math.ceil(wanted / self.rows_per_unit) - self.units
        if copies <= 0:
            return self
        device = self.records.targets.device
        rows = torch.arange((self.units + copies) * self.rows_per_unit, device=device)
        rows[len(self.records) :] %= self.rows_per_unit
        weights = torch.zeros(self.units + copies, device=device)
        weights[: self.units] = 1 if self.weights is None else self.weights
        return Chunk(self.records.rows(rows), len(weights), weights)


def even_slices(count: int, most: int, multiple: int = 1) -> Iterator[slice]:
    """The fewest slices of at most `most` items, nearly equal, so that none is a costly stub.

    Each but the last holds a multiple of `multiple`, which must not exceed `most`.
    """
    blocks = math.ceil(count / multiple)
    pieces = math.ceil(blocks / (most // multiple))
    for piece in range(pieces):
        start, stop = (blocks * end // pieces * multiple for end in (piece, piece + 1))
        yield slice(start, min(stop, count))


def chunks(batch: Batch, most_rows: int, multiple: int = 1) -> Iterator[Chunk]:
    """Chunks of at most `most_rows` rows, except that a larger person gets one alone."""
    weights = batch.weights
    if batch.owners is None:
        for part in even_slices(len(batch), most_rows, multiple):
            records = batch.rows(part)
            yield Chunk(records, len(records), None if weights is None else weights[part])
        return
    counts = batch.owners.unique_consecutive(return_counts=True)[1]
    starts = counts.cumsum(0) - counts
    for count in counts.unique().tolist():
        persons = starts[counts == count, None] + torch.arange(count, device=counts.device)
        for part in even_slices(len(persons), max(1, most_rows // count)):
            rows = persons[part]
            means = None if weights is None else weights[rows].mean(1)
            yield Chunk(batch.rows(rows.flatten()), len(rows), means)
