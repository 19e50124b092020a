"""One try at one round, and the vector that a site sends in it: its values, then a few counts."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_agg.fixed_point import Grid, count_width, decode_count, encode_count
from veilfed.errors import VeilfedError
from veilfed.workloads.base import Shape, Workload

# A weight is a whole number of these parts of 1, so that the total can be checked exactly.
WEIGHT_UNITS = 1 << 40
SCALAR_UNITS = 1 << 48
SCALAR_BITS = 96


@dataclass(frozen=True)
class Summed:
    values: np.ndarray
    weight: int
    overflowed: int
    scalars: tuple[float, ...]


class Attempt:
    """Parties that differ in anything here get different bindings, and never make one sum.

    `state` is the digest of the state as it was sent, which holds a study's whole query with its
    share and its bound. In asynchronous rounds it covers all earlier states too.
    """

    def __init__(
        self,
        run: str,
        when: tuple[int, int],
        cohort: Sequence[str],
        state: bytes,
        shape: Shape,
        workload: Workload,
    ) -> None:
        self.round, self.number = self.when = when
        self.state = state
        self.cohort, self.share, self.ring = (
            tuple(cohort),
            shape.share,
            workload.ring_for(shape.size),
        )
        parts = [run, *when, self.cohort, state.hex(), *shape]
        self.binding = hashlib.sha256(json.dumps(parts).encode()).digest()
        self._sites, self._values = len(cohort), shape.size
        self._bits = [WEIGHT_UNITS.bit_length(), 1] + [SCALAR_BITS] * workload.scalars
        self._widths = [count_width(bits, self._sites, self.ring) for bits in self._bits]
        self.size = self._values + sum(self._widths)

    def blank(self, weight: int, overflowed: bool, scalars: Sequence[float]) -> np.ndarray:
        """A vector with its counts in place, and `values_of` it yet to be filled."""
        if not all(0 <= scalar < 2**SCALAR_BITS / SCALAR_UNITS for scalar in scalars):
            raise VeilfedError("Training has diverged. Lower the learning rate.")
        scaled = [round(scalar * weight / WEIGHT_UNITS * SCALAR_UNITS) for scalar in scalars]
        counts = zip([weight, int(overflowed), *scaled], self._bits, strict=True)
        vector = np.empty(self.size, self.ring)
        vector[self._values :] = np.concatenate(
            [encode_count(count, bits, self._sites, self.ring) for count, bits in counts]
        )
        return vector

    def values_of(self, vector: np.ndarray) -> np.ndarray:
        return vector[: self._values]

    def decode(self, total: np.ndarray, grid: Grid) -> Summed:
        digits = np.split(total[self._values :], np.cumsum(self._widths[:-1]))
        weight, overflowed, *scalars = (decode_count(d, self._sites, self.ring) for d in digits)
        values = grid.decode(self.values_of(total))
        return Summed(values, weight, overflowed, tuple(s / SCALAR_UNITS for s in scalars))


def serial_after(last: tuple[int, int], round_number: int) -> tuple[int, int]:
    """The round and number of the next attempt at this round."""
    return round_number, last[1] + 1 if last[0] == round_number else 1
