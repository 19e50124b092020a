"""One round of a user's own strategy on made-up gradients, so that a fault in it costs nothing."""

import numpy as np

from veilfed.errors import VeilfedError
from veilfed.plan.user_code import describe_failure
from veilfed.workloads.base import SERVER
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy, check_size
from veilfed.workloads.training.terms import counts_steps
from veilfed.workloads.training.work import Average, Work


def rehearse(strategy: Strategy, state: Arrays, steps: int) -> None:
    plan, generator, calls = strategy.plan, np.random.default_rng(0), 0
    rate, allowed = plan.training.learning_rate, plan.aggregation.private_steps or steps

    def gradient(at: np.ndarray) -> np.ndarray:
        nonlocal calls
        calls += 1
        return generator.standard_normal(at.size, np.float32) / np.float32(at.size**0.5)

    def mean_loss(at: np.ndarray, cap: float) -> float:
        gradient(at[:1])
        return cap / 2

    state = {key: np.broadcast_to(array, array.shape) for key, array in state.items()}  # read-only
    shown = {key: array for key, array in state.items() if not key.startswith(SERVER)}
    try:
        with np.errstate(all="ignore"):
            work = Work(shown, {}, steps, rate, plan.training, gradient, mean_loss, 0.1)
            sent, asked = strategy.contribute(work), calls
            if sent.vector.shape == (strategy.size,):
                strategy.apply(state, Average(sent.vector, sent.scalars, 1, rate, 1, 1, 1.0))
            if strategy.personal == "raw":
                strategy.personalise(work)
    except Exception as error:
        raise VeilfedError(
            f"Strategy {plan.aggregation.strategy!r} fails on made-up gradients: "
            f"{describe_failure(error)}."
        ) from error
    check_size(strategy, sent)
    if asked > allowed and counts_steps(plan):
        raise VeilfedError(
            f"The strategy asked for more than the {allowed} private steps a round that it "
            f"declared. Set aggregation.private_steps to {asked}."
        )
