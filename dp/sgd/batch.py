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

        def select(values: Tensor) -> Tensor:
            return values.index_select(0, which) if isinstance(which, Tensor) else values[which]

        return Batch(map_inputs(select, self.inputs), select(self.targets))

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

    def part(self, start: int, stop: int, size: int | None = None) -> "Chunk":
        """Some units, filled up to `size` with copies of the first that have no weight.

        They are copied, since kernels also round by an input's address.
        """
        count, size, each = stop - start, size or stop - start, self.rows_per_unit
        rows = torch.arange(size * each, device=self.records.targets.device)
        weights = None if self.weights is None else self.weights[start:stop]
        if size > count:
            rows[count * each :] %= each
            given, weights = weights, torch.zeros(size, device=rows.device)
            weights[:count] = 1 if given is None else given
        return Chunk(self.records.rows(rows.add_(start * each)), size, weights)


def even_slices(count: int, most: int) -> Iterator[slice]:
    """The fewest slices of at most `most` items, nearly equal, so that none is a costly stub."""
    pieces = math.ceil(count / most)
    for piece in range(pieces):
        yield slice(count * piece // pieces, count * (piece + 1) // pieces)


def by_rows_per_unit(batch: Batch) -> Iterator[Chunk]:
    """One chunk for the units with each number of rows."""
    if batch.owners is None:
        yield from [Chunk(batch, len(batch), batch.weights)] if len(batch) else []
        return
    counts = batch.owners.unique_consecutive(return_counts=True)[1]
    starts = counts.cumsum(0) - counts
    for count in counts.unique().tolist():
        rows = starts[counts == count, None] + torch.arange(count, device=counts.device)
        means = None if batch.weights is None else batch.weights[rows].mean(1)
        yield Chunk(batch.rows(rows.flatten()), len(rows), means)
