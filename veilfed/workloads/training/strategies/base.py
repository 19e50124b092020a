"""The strategy interface, which on its own is FedAvg (McMahan et al., 2017)."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import ValidationError

from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.loading import describe_error
from veilfed.plan.plan import Plan
from veilfed.plan.section import Section
from veilfed.workloads.base import Contribution
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.work import Average, Work

if TYPE_CHECKING:
    from veilfed.models.learner import TorchLearner


class Strategy:
    """Override `contribute`, `apply` or both. Keep what changes in `state` or `work.memory`."""

    Options: ClassVar[type[Section]] = Section
    weights: ClassVar[str] = "size"  # unless the plan says otherwise
    scalars: ClassVar[int] = 0
    allows_partial_work: ClassVar[bool] = False
    # Whether the memory of a round is kept only if its vector was counted.
    memory_follows_sum: ClassVar[bool] = False
    # A "private" personal model is `own_model`. A "raw" one is `personalise`'s, trained without DP.
    personal: ClassVar[Literal["private", "raw"] | None] = None
    personalises_each_round: ClassVar[bool] = False

    def __init__(self, plan: Plan, learner: "TorchLearner", public: Records | None = None) -> None:
        self.plan = plan
        self.learner = learner
        self.options = self.read_options(plan)
        # The shapes of the tensors in the vector.
        self.shapes = [slot.shape for slot in learner.layout]

    @classmethod
    def read_options(cls, plan: Plan) -> Any:
        try:
            return cls.Options.model_validate(plan.aggregation.options)
        except ValidationError as error:
            fault = describe_error(error, cls.Options, "aggregation.options.")
            raise VeilfedError(f"With strategy {plan.aggregation.strategy!r}: {fault}") from None

    @classmethod
    def private_steps(cls, plan: Plan, steps: int) -> int:
        """How often a round of `steps` local steps calls `work.gradient` and `work.mean_loss`.

        For a user's own strategy the plan says this, and the weights, under [aggregation].
        """
        return steps

    @classmethod
    def objection(cls, plan: Plan) -> str | None:
        """Why this strategy would be unsound with the rest of the plan."""
        return None

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def reach(self, steps: int) -> float:
        """A public guess at the vector's length, which sets the first fixed-point scale."""
        training, privacy = self.plan.training, self.plan.privacy
        clipped = self.plan.clips_units and training.optimizer == "sgd"
        step = training.learning_rate * (privacy.clip if clipped else 1.0)
        return step * steps / (1 - training.momentum)

    def start(self, model: np.ndarray) -> Arrays:
        """The state before round 1, beside the model. Its keys, shapes and types never change."""
        return {}

    def contribute(self, work: Work) -> Contribution:
        trained = work.descend(work.model)
        return Contribution(trained - work.model, trained)

    def apply(self, state: Arrays, average: Average) -> None:
        """Put new arrays in the state; the old ones are read-only."""
        state["model"] = state["model"] + average.vector

    def own_model(self, state: Mapping[str, np.ndarray], memory: Arrays) -> np.ndarray:
        """The model that a site starts a round with, and scores."""
        return state["model"]

    def personalise(self, work: Work) -> np.ndarray:
        """Train a personal model with unnoised gradients and a memory that no release can read."""
        return work.descend(work.model)


def check_size(strategy: Strategy, sent: Contribution) -> None:
    if sent.vector.shape != (strategy.size,):
        raise VeilfedError(
            f"The strategy's vector has shape {sent.vector.shape}, but its `shapes` add up to "
            f"{strategy.size} values."
        )
