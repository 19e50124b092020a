"""q-FedAvg (Li et al., 2020): sites with a higher loss get more say. The loss is noised."""

from pydantic import Field

from veilfed.plan.plan import Plan
from veilfed.plan.section import Section
from veilfed.workloads.base import Contribution
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Work

# Noise can take a loss to zero or below, where its powers make no sense.
LEAST_LOSS_SHARE = 0.01


class QFedAvg(Strategy):
    class Options(Section):
        q: float = Field(0.5, ge=0, le=5)
        loss_cap: float = Field(5.0, gt=0, le=100)

    scalars = 1

    @classmethod
    def private_steps(cls, plan: Plan, steps: int) -> int:
        return steps + 1

    @classmethod
    def objection(cls, plan: Plan) -> str | None:
        if plan.aggregation.weights not in (None, "size"):
            return "it favours the sites that the model serves worst, and FedDAAW does the opposite"
        return None

    def contribute(self, work: Work) -> Contribution:
        q, cap = self.options.q, self.options.loss_cap
        loss = min(max(work.mean_loss(work.model, cap), LEAST_LOSS_SHARE * cap), cap)
        trained = work.descend(work.model)
        update = trained - work.model
        # The paper's Delta and h, both divided by its Lipschitz constant, 1 / learning rate. The
        # noise's known part of the squared length says nothing of curvature, so it is taken out.
        noise = update.size * work.steps * (work.learning_rate * work.gradient_noise) ** 2
        squared_length = max(float(update @ update) - noise, 0)
        curvature = q * loss ** (q - 1) * squared_length / work.learning_rate + loss**q
        return Contribution(loss**q * update, trained, (curvature,))

    def apply(self, state: Arrays, average: Average) -> None:
        if average.scalars[0] > 0:
            state["model"] = state["model"] + average.vector / average.scalars[0]
