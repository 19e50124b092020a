"""First-order Per-FedAvg (Fallah et al., 2020): a global model that adapts well in a few steps."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from veilfed.plan.plan import Plan
from veilfed.plan.section import Section
from veilfed.workloads.base import Contribution
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Work


class PerFedAvg(Strategy):
    class Options(Section):
        alpha: float = Field(0.1, gt=0)
        tuning_steps: int = Field(10, ge=1, le=1_000_000)

    personal = "raw"

    @classmethod
    def private_steps(cls, plan: Plan, steps: int) -> int:
        return 2 * steps

    def contribute(self, work: Work) -> Contribution:
        alpha = self.options.alpha
        trained = work.descend(
            work.model, gradient=lambda at: work.gradient(at - alpha * work.gradient(at))
        )
        return Contribution(trained - work.model, trained)

    def personalise(self, work: Work) -> np.ndarray:
        adapting = replace(work, learning_rate=self.options.alpha)
        return adapting.descend(work.model, steps=self.options.tuning_steps)
