"""What a rule knows about the call that it runs."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor

from dp.sgd.gradients import Dense, UnitGradients

Found = Iterator[tuple[Tensor, UnitGradients]]


class Call(Protocol):
    """One call of a function during the forward pass over a chunk."""

    units: int
    rows: int
    rearranges: bool

    def trains(self, value: Any) -> bool:
        """Whether a value is a trainable parameter, or made from parameters alone."""

    def by_unit(self, values: Tensor) -> Tensor:
        """A tensor laid out like the call's output, with its batch axis moved to the front."""

    def watch(self, output: Tensor, then: Callable[[Tensor], Found]) -> Tensor:
        """Have `then` called with the gradient of `output`, which is returned."""


def by_position(call: Call, values: Tensor, width: int) -> Tensor:
    """As (units, positions, width): a unit's rows, tokens and pixels all count as positions."""
    return call.by_unit(values).reshape(call.units, -1, width)


def summed(values: Tensor) -> Dense:
    return Dense(values.sum(1) if values.shape[1] > 1 else values[:, 0])
