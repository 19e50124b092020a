"""What a round asks of its noise mode."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from dp.gate import Spend
from secure_agg.fixed_point import Grid
from veilfed.federation.attempt import Attempt, Summed
from veilfed.federation.weights import Weights
from veilfed.workloads.base import SiteWork, State, Turn, Workload


class Noise(ABC):
    name: ClassVar[str]  # as in the terms

    def __init__(self, workload: Workload) -> None:
        self.workload, self.terms = workload, workload.terms

    @abstractmethod
    def grid(self, attempt: Attempt, state: State) -> Grid:
        """The fixed-point scale. Raises PeerError for a state that gives none."""

    @abstractmethod
    def vector(
        self, work: SiteWork, spend: Spend, turn: Turn, attempt: Attempt, weights: Weights
    ) -> np.ndarray:
        """A site's noised vector in the ring, with its signals and weight declared on the spend."""

    def divisor(self, attempt: Attempt) -> float:
        """What a vector's values are divided by, beside its weight, to give a mean."""
        return 1.0

    def next_bound(self, grid: Grid, summed: Summed, weights: list[int]) -> float | None:
        """For the next grid, where a sum may steer that."""
        return None
