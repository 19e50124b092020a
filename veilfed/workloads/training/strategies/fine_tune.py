"""FedAvg, after which each site tunes the final model on its own records."""

import numpy as np
from pydantic import Field

from veilfed.plan.section import Section
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Work


class FineTune(Strategy):
    class Options(Section):
        tuning_steps: int = Field(50, ge=1, le=1_000_000)

    personal = "raw"

    def personalise(self, work: Work) -> np.ndarray:
        return work.descend(work.model, steps=self.options.tuning_steps)
