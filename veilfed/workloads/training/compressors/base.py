"""The compressor interface, which on its own sends everything."""

import math

import numpy as np

from dp.randomness import Randomness
from veilfed.plan.settings import AggregationPlan
from veilfed.workloads.memory import Arrays


class Compressor:
    # Whether `unpack` undoes `pack`.
    lossless = True
    # Whether a site adds what was left out to its next vector (error feedback).
    carries_over = True
    # Set where the packed values have a known range.
    bound: float | None = None

    def __init__(
        self, plan: AggregationPlan, shapes: list[tuple[int, ...]], public: Randomness
    ) -> None:
        self.plan = plan
        self.shapes = shapes
        self.public = public
        self.full_size = sum(math.prod(shape) for shape in shapes)

    @property
    def size(self) -> int:
        return self.full_size

    @property
    def ring(self) -> np.dtype:
        return np.dtype(f"<u{self.plan.bits // 8}")

    def start(self) -> Arrays:
        return {}

    def coarsen(self, vector: np.ndarray) -> np.ndarray:
        """Comes before the weight, and so need not be linear."""
        return vector

    def pack(self, vector: np.ndarray, state: Arrays) -> np.ndarray:
        return vector

    def unpack(self, values: np.ndarray, state: Arrays) -> np.ndarray:
        return values

    def advance(self, mean: np.ndarray, state: Arrays, round_number: int) -> None:
        """Choose the next round's map from the unmasked mean."""
