"""What a strategy is given at a site, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from veilfed.plan.settings import TrainingPlan
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.optimizers import direction, fresh_slots


@dataclass(frozen=True)
class Work:
    """A strategy never sees records. It has `gradient` and `mean_loss`, which are noised.

    Each call of either is one private step, so all that a strategy computes is post-processing.
    """

    state: Mapping[str, np.ndarray]
    memory: Arrays  # the site's own, kept between rounds
    steps: int
    learning_rate: float
    training: TrainingPlan
    gradient: Callable[[np.ndarray], np.ndarray]
    mean_loss: Callable[[np.ndarray, float], float]  # at these weights, each loss capped at this
    gradient_noise: float  # the standard deviation in each value of a gradient

    @property
    def model(self) -> np.ndarray:
        return self.state["model"]

    def descend(
        self,
        start: np.ndarray,
        *,
        steps: int | None = None,
        gradient: Callable[[np.ndarray], np.ndarray] | None = None,
        only: np.ndarray | None = None,
    ) -> np.ndarray:
        """Run the plan's optimizer from `start`. `only` flags the weights that may move."""
        gradient = gradient or self.gradient
        weights = start.copy()
        slots = fresh_slots(self.training, weights)
        for step in range(1, (self.steps if steps is None else steps) + 1):
            move = direction(self.training, slots, weights, gradient(weights), step)
            weights -= self.learning_rate * (move if only is None else move * only)
        return weights


@dataclass(frozen=True)
class Average:
    """The weighted mean of one round's contributions."""

    vector: np.ndarray
    scalars: tuple[float, ...]
    round: int
    learning_rate: float
    sites: int  # the survivors
    size: int  # their declared sizes, added up
    share: float  # that, as a share of the whole federation's
