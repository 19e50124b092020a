"""SGD with momentum, and Adam, on a flat vector. Sites and the coordinator both use them."""

import numpy as np

from veilfed.plan.settings import TrainingPlan
from veilfed.workloads.memory import Arrays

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
