"""FedProx (Li et al., 2020): a pull toward the global model, and partial work from slow sites."""

from pydantic import Field

from veilfed.plan.section import Section
from veilfed.workloads.base import Contribution
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Work


class FedProx(Strategy):
    class Options(Section):
        mu: float = Field(0.05, ge=0)

    allows_partial_work = True

    def contribute(self, work: Work) -> Contribution:
        mu = self.options.mu
        trained = work.descend(
            work.model, gradient=lambda at: work.gradient(at) + mu * (at - work.model)
        )
        return Contribution(trained - work.model, trained)
