"""Federated distillation (FedMD; Li and Wang, 2019): sites average their outputs on public data.

No weights travel up, so each site may have a model of its own.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.plan.plan import Plan
from veilfed.plan.section import Section
from veilfed.plan.settings import TrainingPlan
from veilfed.workloads.base import Contribution
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Work, direction, fresh_slots

if TYPE_CHECKING:
    from veilfed.models.learner import TorchLearner

ADAM = TrainingPlan(optimizer="adam")


class Distillation(Strategy):
    class Options(Section):
        public_steps: int = Field(30, ge=1, le=100_000)
        public_batch_size: int = Field(128, ge=1)
        public_learning_rate: float = Field(0.003, gt=0)

    personal = "private"

    def __init__(self, plan: Plan, learner: "TorchLearner", public: Records | None = None) -> None:
        super().__init__(plan, learner, public)
        assert public is not None
        self._public = learner.prepare(public)
        self.shapes = [(len(public), task_for(plan.task).outputs)]

    @classmethod
    def objection(cls, plan: Plan) -> str | None:
        if plan.aggregation.public_data is None:
            return 'it needs public records to label: set public_data = "FILE" under [aggregation]'
        if plan.task.is_dense:
            return "it takes a few outputs a record, and not one for each pixel or token"
        if plan.aggregation.compression != "none":
            return "outputs are not updates, so compression does not apply"
        return None

    def reach(self, steps: int) -> float:
        return float(np.sqrt(self.size))

    def start(self, model: np.ndarray) -> Arrays:
        return {"consensus": np.zeros(self.shapes[0], np.float32)}

    def own_model(self, state: Mapping[str, np.ndarray], memory: Arrays) -> np.ndarray:
        own = memory["model"] if "model" in memory else self.learner.start()
        return self._imitate(own, state["consensus"]) if state["consensus"].any() else own

    def contribute(self, work: Work) -> Contribution:
        trained = work.memory["model"] = work.descend(self.own_model(work.state, work.memory))
        return Contribution(self.learner.outputs(trained, self._public).ravel(), trained)

    def apply(self, state: Arrays, average: Average) -> None:
        state["consensus"] = average.vector.reshape(self.shapes[0])
        state["model"] = self._imitate(state["model"], state["consensus"])

    def _imitate(self, weights: np.ndarray, consensus: np.ndarray) -> np.ndarray:
        """Fit the consensus under a Huber loss. Only public records are read."""
        options, count = self.options, len(self._public)
        batch_size = min(options.public_batch_size, count)
        slots = fresh_slots(ADAM, weights)
        for step in range(options.public_steps):
            rows = np.arange(step * batch_size, (step + 1) * batch_size) % count
            batch = self._public.select_rows(rows)
            errors = np.clip(self.learner.outputs(weights, batch) - consensus[rows], -1, 1)
            gradient = self.learner.backpropagate(weights, batch, errors / batch_size)
            move = direction(ADAM, slots, weights, gradient, step + 1)
            weights = weights - options.public_learning_rate * move
        return weights
