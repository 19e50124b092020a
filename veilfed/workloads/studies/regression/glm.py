"""Linear, logistic and Poisson regression."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from veilfed.errors import VeilfedError
from veilfed.plan.formula import parse_factor
from veilfed.plan.plan import Plan
from veilfed.plan.regression import GlmPlan
from veilfed.workloads.studies.columns import Categories
from veilfed.workloads.studies.regression.design import number_variable
from veilfed.workloads.studies.regression.families import Binomial, Gaussian, Poisson
from veilfed.workloads.studies.regression.fit import RegressionStudy
from veilfed.workloads.studies.regression.scales import ColumnScale, Variable, mean_and_deviation
from veilfed.workloads.studies.regression.step_budget import StepBudget
from veilfed.workloads.studies.regression.steps import NewtonStep
from veilfed.workloads.studies.study import Sum

FAMILIES = {"gaussian": Gaussian, "binomial": Binomial, "poisson": Poisson}


class Glm(RegressionStudy):
    """The outcomes are the formula's own, and then any offset."""

    def __init__(self, plan: Plan, sizes: Mapping[str, int], site: int = 0) -> None:
        assert isinstance(plan.study, GlmPlan)
        super().__init__(plan, sizes, site)
        self.asked, formula, key = plan.study, self.formula, "study.formula"
        self.family, self.kind = FAMILIES[self.asked.family](), self.asked.family
        assert formula.outcome
        if self.kind == "binomial":
            if formula.outcome.function == "log":
                raise VeilfedError(
                    f"The outcome of a logistic regression cannot be {formula.outcome.name}."
                )
            self.happened, read = self.event(formula.outcome.column, key)
            self.outcomes = [Variable(formula.outcome.column, read)]
        else:
            self.outcomes = [number_variable(self, formula.outcome, key)]
        if self.kind == "poisson" and self.outcomes[0].low < 0:
            raise VeilfedError(
                f"A Poisson regression needs counts, but the range of {formula.outcome.name!r} "
                "goes below 0. Start it at 0, or choose another family."
            )
        if self.asked.offset is not None:
            self.outcomes.append(
                number_variable(self, parse_factor(self.asked.offset), "study.offset")
            )

    def made_up_outcomes(self, rate: float, rows: int, random: np.random.Generator) -> np.ndarray:
        own, *offset = self.outcomes
        if self.kind == "gaussian":
            values = own.made_up(rows, random)
        else:
            values = random.poisson(-math.log1p(-rate), rows).clip(max=own.high)
        return np.array([values, *(np.full(rows, min(max(0, o.low), o.high)) for o in offset)])

    def _outcome(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        return values[0], values[1] if len(values) > 1 else 0.0

    def _events(self, values: np.ndarray) -> np.ndarray:
        return values[0] > 0.5

    def _sketched(self) -> list[Variable]:
        own, *offset = self.outcomes
        if self.kind == "poisson":
            own = replace(own, low=math.log1p(own.low), high=math.log1p(own.high))
        return [own] * (self.kind != "binomial") + offset

    def _sketch(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "poisson":
            return np.vstack([np.log1p(values[0]), values[1:]])
        return values[self.kind == "binomial" :]

    def _start(
        self,
        step: NewtonStep,
        scales: list[ColumnScale],
        rate: float,
        budget: StepBudget,
        last: Sum,
    ) -> NewtonStep:
        offset, offset_variance, information = 0.0, 0.0, self.family.information_at(rate)
        if self.asked.offset is not None:
            offset, offset_variance = scales[-1].mean, scales[-1].deviation ** 2
        if self.kind == "binomial":
            level, spread = math.log(rate / (1 - rate)), 1.0
        elif self.kind == "gaussian":
            (level, spread), information = mean_and_deviation(self.outcomes[0], scales[0]), 1.0
            spread = math.sqrt(spread**2 + offset_variance)
        else:
            deviation = scales[0].deviation
            if rate > 0.7:  # few zeros tell little of the mean
                information = max(math.expm1(scales[0].mean + deviation**2 / 2), 1)
            level = math.log(information) - min(offset_variance, 2) / 2
            spread = 2 ** round(math.log2(max(deviation * math.sqrt(information), 1)))
        return replace(step, level=level - offset, spread=spread, information=information)

    def _model(self, step: NewtonStep) -> dict[str, Any]:
        notes, outcome = [], self.outcomes[0].name
        if self.kind == "binomial":
            notes.append(f"Odds are those of {outcome} being {self.happened!r}.")
        if self.kind == "gaussian" and self._has_two_values():
            notes.append(
                f"{outcome} has two values, and this linear model gives differences of their "
                'mean. For odds ratios, use family="binomial".'
            )
        if (
            self.kind == "poisson"
            and self.asked.offset
            and not self.outcomes[1].name.startswith("log(")
        ):
            offset = self.asked.offset
            notes.append(
                f'The offset {offset} is added as it is. For a time at risk, write "log({offset})".'
            )
        if step.long_reach:
            kind = "overdispersed" if self.kind == "poisson" else "skewed"
            notes.append(f"The residuals are {kind}, so they got a wider bound and more noise.")
        return {"notes": notes}

    def _has_two_values(self) -> bool:
        column = self.columns.get(self.outcomes[0].name)
        return isinstance(column, Categories) and len(column.values) == 2
