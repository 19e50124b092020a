"""pFedMe (Dinh et al., 2020): the global model follows personal models that are tied to it."""

import numpy as np
from pydantic import Field

from veilfed.plan.plan import Plan
from veilfed.plan.section import Section
from veilfed.workloads.base import Contribution
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Work


class PFedMe(Strategy):
    class Options(Section):
        pull: float = Field(1.0, gt=0)
        inner_steps: int = Field(3, ge=1, le=1000)
        inner_learning_rate: float = Field(0.3, gt=0)
        beta: float = Field(1.0, gt=0)

    personal = "raw"

    @classmethod
    def private_steps(cls, plan: Plan, steps: int) -> int:
        return steps * int(cls.read_options(plan).inner_steps)

    def contribute(self, work: Work) -> Contribution:
        personal = work.model

        def envelope_gradient(at: np.ndarray) -> np.ndarray:
            nonlocal personal
            personal = self._approach(work, personal, at, self.options.inner_steps)
            return self.options.pull * (at - personal)

        trained = work.descend(work.model, gradient=envelope_gradient)
        return Contribution(trained - work.model, trained)

    def apply(self, state: Arrays, average: Average) -> None:
        state["model"] = state["model"] + self.options.beta * average.vector

    def personalise(self, work: Work) -> np.ndarray:
        return self._approach(work, work.model, work.model, work.steps * self.options.inner_steps)

    def _approach(
        self, work: Work, start: np.ndarray, anchor: np.ndarray, steps: int
    ) -> np.ndarray:
        """Descend the site's loss plus the pull toward the anchor."""
        for _ in range(steps):
            slope = work.gradient(start) + self.options.pull * (start - anchor)
            start = start - self.options.inner_learning_rate * slope
        return start
