"""FedNova (Wang et al., 2020): a site that takes more steps does not get more say."""

from veilfed.plan.plan import Plan
from veilfed.workloads.base import Contribution
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Work


class FedNova(Strategy):
    scalars = 1
    allows_partial_work = True

    @classmethod
    def objection(cls, plan: Plan) -> str | None:
        if plan.training.optimizer != "sgd":
            return "it needs an update that is a fixed sum of gradients, which Adam's is not"
        return None

    def contribute(self, work: Work) -> Contribution:
        trained = work.descend(work.model)
        # The total weight of all gradients in the update.
        momentum = self.plan.training.momentum
        length = sum(1 - momentum**step for step in range(1, work.steps + 1)) / (1 - momentum)
        return Contribution((trained - work.model) / length, trained, (length,))

    def apply(self, state: Arrays, average: Average) -> None:
        state["model"] = state["model"] + average.scalars[0] * average.vector
