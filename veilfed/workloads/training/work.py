"""What a strategy is given, and the optimizers that sites and the coordinator both use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from veilfed.plan.settings import TrainingPlan
from veilfed.workloads.memory import Arrays

# A step goes through a large model in parts, so that no intermediate result leaves the cache.
CACHED_VALUES = 1 << 16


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
            found = gradient(weights)
            for first in range(0, len(weights), CACHED_VALUES):
                part = slice(first, first + CACHED_VALUES)
                own = {name: slot[part] for name, slot in slots.items()}
                move = direction(self.training, own, weights[part], found[part], step)
                weights[part] -= self.learning_rate * (move if only is None else move * only[part])
                for name, slot in slots.items():
                    slot[part] = own[name]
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


ADAM_BETAS = 0.9, 0.999
ADAM_EPSILON = 1e-8


def fresh_slots(training: TrainingPlan, weights: np.ndarray) -> Arrays:
    """What the optimizer remembers between steps."""
    if training.optimizer == "adam":
        return {"first": np.zeros_like(weights), "second": np.zeros_like(weights)}
    return {"first": np.zeros_like(weights)} if training.momentum else {}


def direction(
    training: TrainingPlan, slots: Arrays, weights: np.ndarray, gradient: np.ndarray, step: int
) -> np.ndarray:
    """What to subtract from the weights, before the learning rate. Steps count from 1."""
    if training.optimizer == "adam":
        beta1, beta2 = ADAM_BETAS
        slots["first"] = beta1 * slots["first"] + (1 - beta1) * gradient
        slots["second"] = beta2 * slots["second"] + (1 - beta2) * np.square(gradient)
        scale = np.sqrt(slots["second"] / (1 - beta2**step)) + ADAM_EPSILON
        gradient = slots["first"] / ((1 - beta1**step) * scale)
    elif training.momentum:
        gradient = slots["first"] = training.momentum * slots["first"] + gradient
    # Decay is decoupled, as in AdamW.
    return gradient + training.weight_decay * weights if training.weight_decay else gradient
