"""Encoded records, as numpy arrays."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from veilfed.data.stored_rows import blocks, gathered, is_stored
from veilfed.errors import VeilfedError

Inputs = np.ndarray | dict[str, np.ndarray]
InputShape = tuple[int, ...] | dict[str, tuple[int, ...]]


def map_inputs(function: Callable[[np.ndarray], np.ndarray], inputs: Inputs) -> Inputs:
    if isinstance(inputs, dict):
        return {name: function(array) for name, array in inputs.items()}
    return function(inputs)


def shape_of(inputs: Inputs) -> InputShape:
    """The shape of one record's inputs."""
    if isinstance(inputs, dict):
        return {name: array.shape[1:] for name, array in inputs.items()}
    return inputs.shape[1:]


def join_inputs(parts: Sequence[Inputs]) -> Inputs:
    first = parts[0]
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts]) for name in first}
    return _joined(parts)


def _joined(arrays: Sequence[Any]) -> np.ndarray:
    if len({array.dtype == np.uint8 for array in arrays}) > 1:
        raise VeilfedError(
            "Some of the data is uint8, which is divided by 255, and some is not. Give one type."
        )
    return _stacked(arrays)


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if not any(map(is_stored, arrays)):
        return np.concatenate(arrays)
    dtype = np.result_type(*(array.dtype for array in arrays))
    return gathered(block.astype(dtype, copy=False) for array in arrays for block in blocks(array))


@dataclass(frozen=True, eq=False)
class Records:
    """Rows of inputs and targets. A unit of privacy is one row, or all rows of one person.

    `persons` holds an integer for each row. Rows are put in its order, so that each person's
    rows lie together. Large inputs and masks may be `StoredRows`.
    """

    inputs: Inputs
    targets: np.ndarray
    persons: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.persons is not None and (self.persons[1:] < self.persons[:-1]).any():
            ordered = self.select_rows(np.argsort(self.persons, kind="stable"))
            for name in ("inputs", "targets", "persons"):
                object.__setattr__(self, name, getattr(ordered, name))

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def unit_starts(self) -> np.ndarray:
        """The first row of each unit."""
        return np.arange(len(self)) if self.persons is None else self._unit_edges[:-1]

    @cached_property
    def _unit_edges(self) -> np.ndarray:
        assert self.persons is not None
        return np.append(np.unique(self.persons, return_index=True)[1], len(self))

    @cached_property
    def owners(self) -> np.ndarray | None:
        """Each row's unit, from 0 and rising; None where each row is its own unit."""
        if self.persons is None:
            return None
        return np.unique(self.persons, return_inverse=True)[1]

    @property
    def units(self) -> int:
        return len(self) if self.persons is None else len(self.unit_starts)

    def select_rows(self, rows: np.ndarray | slice) -> "Records":
        return Records(
            map_inputs(lambda array: array[rows], self.inputs),
            self.targets[rows],
            None if self.persons is None else self.persons[rows],
        )

    def select_units(
        self, units: np.ndarray, most_rows: int | None = None, uniforms: np.ndarray | None = None
    ) -> "Records":
        """The rows of these units, given as distinct indices or as one flag a unit.

        Of a person with more than `most_rows`, that many are taken, evenly spaced from a start that
        the person's number in `uniforms` picks. Each row has the same chance, and the time does not
        depend on how many there are.
        """
        if self.persons is None:
            return self.select_rows(units)
        units = np.flatnonzero(units) if units.dtype == bool else np.sort(units)
        starts, stops = self._unit_edges[units], self._unit_edges[units + 1]
        counts = stops - starts
        kept = np.minimum(counts, most_rows or counts)
        offsets = np.zeros_like(counts) if uniforms is None else (uniforms * counts).astype(int)
        each = np.arange(len(units)).repeat(kept)
        places = np.arange(len(each)) - (kept.cumsum() - kept)[each]
        return self.select_rows(
            starts[each] + (places * counts[each] + offsets[each]) // kept[each]
        )

    def digest(self) -> str:
        """Changes with any value, so that a site can refuse to resume on other data."""
        named = self.inputs if isinstance(self.inputs, dict) else {"inputs": self.inputs}
        state = hashlib.sha256()
        for name, array in [*sorted(named.items()), ("y", self.targets), ("id", self.persons)]:
            if array is not None:
                state.update(repr((name, array.dtype.str, array.shape)).encode())
                for block in blocks(array):
                    state.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        return state.hexdigest()


def join_records(parts: Sequence[Records]) -> Records:
    """All the rows together. Persons of different parts stay different persons."""
    if len(parts) == 1:
        return parts[0]
    persons = None
    if parts[0].persons is not None:
        firsts = np.cumsum([0, *(part.units for part in parts[:-1])])
        persons = np.concatenate(
            [part.owners + first for part, first in zip(parts, firsts, strict=True)]
        )
    return Records(
        join_inputs([part.inputs for part in parts]),
        _stacked([part.targets for part in parts]),
        persons,
    )
