"""SCAFFOLD (Karimireddy et al., 2020), option II: control variates cancel each site's drift."""

from typing import TYPE_CHECKING

import numpy as np

from veilfed.data.records import Records
from veilfed.plan.plan import Plan
from veilfed.workloads.base import Contribution
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Work

if TYPE_CHECKING:
    from veilfed.models.learner import TorchLearner


class Scaffold(Strategy):
    memory_follows_sum = True

    def __init__(self, plan: Plan, learner: "TorchLearner", public: Records | None = None) -> None:
        super().__init__(plan, learner, public)
        self.shapes = self.shapes * 2
        # Brings the control's change to the update's scale, as the two share one grid.
        self._scale = plan.training.learning_rate * plan.training.local_steps

    @classmethod
    def objection(cls, plan: Plan) -> str | None:
        if plan.training.optimizer != "sgd" or plan.training.momentum:
            return "its control variates are read off plain SGD steps, without momentum or Adam"
        if plan.aggregation.weights not in (None, "size"):
            return "the global control is the mean of the sites' only under fixed weights"
        if plan.aggregation.compression != "none":
            return "compression would part the global control from the sites' own"
        return None

    def start(self, model: np.ndarray) -> Arrays:
        return {"control": np.zeros_like(model)}

    def contribute(self, work: Work) -> Contribution:
        own = work.memory.get("control", np.zeros_like(work.model))
        correction = work.state["control"] - own
        trained = work.descend(work.model, gradient=lambda at: work.gradient(at) + correction)
        update = trained - work.model
        change = -update / (work.steps * work.learning_rate) - work.state["control"]
        work.memory["control"] = own + change
        return Contribution(np.concatenate([update, self._scale * change]), trained)

    def apply(self, state: Arrays, average: Average) -> None:
        update, change = np.split(average.vector, 2)
        state["model"] = state["model"] + update
        state["control"] = state["control"] + average.share / self._scale * change
