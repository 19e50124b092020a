"""Strategies in which some layers stay at each site. They are trained privately all the same."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.models.layout import Layout, TensorSlot
from veilfed.plan.plan import Plan
from veilfed.plan.section import Section
from veilfed.workloads.base import Contribution
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Work

if TYPE_CHECKING:
    from veilfed.models.learner import TorchLearner


class FedPer(Strategy):
    """FedPer (Arivazhagan et al., 2019): each site keeps the last layers."""

    class Options(Section):
        head_layers: int = Field(1, ge=1)

    personal = "private"
    needs = "more layers than head_layers"

    def __init__(self, plan: Plan, learner: "TorchLearner", public: Records | None = None) -> None:
        super().__init__(plan, learner, public)
        kept = self._kept(learner.layout)
        if not 0 < len(kept) < len(learner.layout):
            raise VeilfedError(
                f"Strategy {plan.aggregation.strategy!r} needs a model with {self.needs}."
            )
        self.shapes = [slot.shape for slot in learner.layout if slot not in kept]
        self._local = np.zeros(learner.layout[-1].stop, dtype=bool)
        for slot in kept:
            self._local[slot.start : slot.stop] = True

    def _kept(self, layout: Layout) -> list[TensorSlot]:
        layers = list(dict.fromkeys(slot.layer for slot in layout))
        return [slot for slot in layout if slot.layer in layers[-self.options.head_layers :]]

    def _train(self, work: Work, start: np.ndarray) -> np.ndarray:
        return work.descend(start)

    def own_model(self, state: Mapping[str, np.ndarray], memory: Arrays) -> np.ndarray:
        model = state["model"].copy()
        if "layers" in memory:
            model[self._local] = memory["layers"]
        return model

    def contribute(self, work: Work) -> Contribution:
        trained = self._train(work, self.own_model(work.state, work.memory))
        work.memory["layers"] = trained[self._local]
        return Contribution((trained - work.model)[~self._local], trained)

    def apply(self, state: Arrays, average: Average) -> None:
        state["model"] = state["model"].copy()
        state["model"][~self._local] += average.vector


class FedRep(FedPer):
    """FedRep (Collins et al., 2021): train the site's head first, then the shared body."""

    class Options(FedPer.Options):
        head_steps: int = Field(5, ge=1, le=10_000)

    @classmethod
    def private_steps(cls, plan: Plan, steps: int) -> int:
        return steps + int(cls.read_options(plan).head_steps)

    def _train(self, work: Work, start: np.ndarray) -> np.ndarray:
        with_head = work.descend(start, steps=self.options.head_steps, only=self._local)
        return work.descend(with_head, only=~self._local)


class FedBn(FedPer):
    """FedBN (Li et al., 2021): each site keeps its norm layers, which here never mix records."""

    Options = Section  # type: ignore[assignment]
    needs = "norm layers; for a built-in one, set norm = true under [model]"

    def _kept(self, layout: Layout) -> list[TensorSlot]:
        return [slot for slot in layout if slot.is_norm]
