"""Rounds of one gradient step, for shared noise. The optimizer runs on the unmasked sum."""

import numpy as np

from veilfed.workloads.base import SERVER, Contribution
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Work, direction, fresh_slots

SLOTS = SERVER + "optimizer/"


class ServerStep(Strategy):
    def reach(self, steps: int) -> float:
        return 1.0

    def start(self, model: np.ndarray) -> Arrays:
        return {SLOTS + name: slot for name, slot in fresh_slots(self.plan.training, model).items()}

    def contribute(self, work: Work) -> Contribution:
        """Only for a baseline without privacy: a share of noise never passes through a strategy."""
        return Contribution(work.gradient(work.model))

    def apply(self, state: Arrays, average: Average) -> None:
        slots = {key.removeprefix(SLOTS): state[key] for key in state if key.startswith(SLOTS)}
        move = direction(self.plan.training, slots, state["model"], average.vector, average.round)
        state["model"] = state["model"] - average.learning_rate * move
        state.update({SLOTS + name: slot for name, slot in slots.items()})
