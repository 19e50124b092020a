"""Ditto (Li et al., 2021): beside FedAvg, a personal model that is pulled toward the global one."""

import numpy as np
from pydantic import Field

from veilfed.plan.section import Section
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Work


class Ditto(Strategy):
    class Options(Section):
        pull: float = Field(0.1, ge=0)

    personal = "raw"
    personalises_each_round = True

    def personalise(self, work: Work) -> np.ndarray:
        pull = self.options.pull
        work.memory["model"] = work.descend(
            work.memory.get("model", work.model),
            gradient=lambda at: work.gradient(at) + pull * (at - work.model),
        )
        return work.memory["model"]
