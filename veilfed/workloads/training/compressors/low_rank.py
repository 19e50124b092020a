"""Low-rank updates, after PowerSGD (Vogels et al., 2019), in one sum a round.

For each matrix M a site sends M V and U'M, with public orthonormal U and V. Together they give M's
projection on those columns and rows, and their means give the next U and V.
"""

import math
from collections.abc import Iterator

import numpy as np

from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.compressors.base import Compressor


class LowRank(Compressor):
    lossless = False

    @property
    def size(self) -> int:
        return sum(packed.stop - packed.start for _, _, packed, _ in self._tensors())

    def start(self) -> Arrays:
        state = {}
        for key, _, _, sides in self._tensors():
            for name, side in zip("uv", sides or (), strict=False):
                draw = self.public.derive(key, name).normal(side * self.plan.rank)
                state[key + name] = _orthonormal(draw.reshape(side, -1))
        return state

    def pack(self, vector: np.ndarray, state: Arrays) -> np.ndarray:
        parts = []
        for key, full, _, sides in self._tensors():
            if sides:
                matrix = vector[full].reshape(sides)
                parts += [
                    (matrix @ state[key + "v"]).ravel(),
                    (matrix.T @ state[key + "u"]).ravel(),
                ]
            else:
                parts.append(vector[full])
        return np.concatenate(parts)

    def unpack(self, values: np.ndarray, state: Arrays) -> np.ndarray:
        vector = np.empty(self.full_size, values.dtype)
        for key, full, packed, sides in self._tensors():
            if sides:
                u, v = state[key + "u"], state[key + "v"]
                columns, rows = self._factors(values[packed], sides)
                vector[full] = ((columns - u @ (u.T @ columns)) @ v.T + u @ rows.T).ravel()
            else:
                vector[full] = values[packed]
        return vector

    def advance(self, mean: np.ndarray, state: Arrays, round_number: int) -> None:
        for key, _, packed, sides in self._tensors():
            if sides:
                columns, rows = self._factors(mean[packed], sides)
                state[key + "u"], state[key + "v"] = _orthonormal(columns), _orthonormal(rows)

    def _factors(self, values: np.ndarray, sides: tuple[int, int]) -> list[np.ndarray]:
        return np.split(values.reshape(-1, self.plan.rank), [sides[0]])

    def _tensors(self) -> Iterator[tuple[str, slice, slice, tuple[int, int] | None]]:
        """Each tensor's key, its place in both vectors, and its sides if factors are shorter."""
        full = packed = 0
        for number, shape in enumerate(self.shapes):
            size = math.prod(shape)
            sides = (shape[0], size // shape[0]) if len(shape) > 1 else (size, 1)
            sent = min(size, self.plan.rank * sum(sides))
            places = slice(full, full + size), slice(packed, packed + sent)
            yield f"compressor/{number}/", *places, sides if sent < size else None
            full, packed = full + size, packed + sent


def _orthonormal(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.qr(matrix)[0].astype(np.float32)
