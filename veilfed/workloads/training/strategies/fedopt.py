"""FedAdam and FedYogi (Reddi et al., 2021): an adaptive step on the mean update."""

import numpy as np
from pydantic import Field

from veilfed.plan.section import Section
from veilfed.workloads.base import SERVER
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average

FIRST, SECOND = SERVER + "first", SERVER + "second"


class FedAdam(Strategy):
    class Options(Section):
        server_learning_rate: float = Field(0.03, gt=0)
        beta1: float = Field(0.9, ge=0, lt=1)
        beta2: float = Field(0.99, ge=0, lt=1)
        tau: float = Field(1e-3, gt=0)

    def start(self, model: np.ndarray) -> Arrays:
        return {FIRST: np.zeros_like(model), SECOND: np.full_like(model, self.options.tau**2)}

    def apply(self, state: Arrays, average: Average) -> None:
        options = self.options
        state[FIRST] = options.beta1 * state[FIRST] + (1 - options.beta1) * average.vector
        change = self._second_moment_change(state[SECOND], np.square(average.vector))
        state[SECOND] = state[SECOND] + (1 - options.beta2) * change
        step = state[FIRST] / (np.sqrt(state[SECOND]) + options.tau)
        state["model"] = state["model"] + options.server_learning_rate * step

    def _second_moment_change(self, second: np.ndarray, square: np.ndarray) -> np.ndarray:
        return square - second


class FedYogi(FedAdam):
    def _second_moment_change(self, second: np.ndarray, square: np.ndarray) -> np.ndarray:
        return square * np.sign(square - second)
