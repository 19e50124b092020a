"""Hazard ratios, from a piecewise-exponential model.

Cox's partial likelihood compares each event with all who are still at risk, so one record changes
what every other adds. With a constant baseline hazard in each interval of follow-up, a record's
score is its own, and the estimates are nearly the same.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.formula import Factor
from veilfed.plan.plan import Plan
from veilfed.plan.regression import CoxPlan
from veilfed.text import count
from veilfed.workloads.studies.regression.baseline import (
    Baseline,
    life_table_query,
    life_table_rows,
)
from veilfed.workloads.studies.regression.design import number_variable
from veilfed.workloads.studies.regression.families import Hazard
from veilfed.workloads.studies.regression.fit import RegressionStudy
from veilfed.workloads.studies.regression.scales import ColumnScale, Variable
from veilfed.workloads.studies.regression.step_budget import StepBudget
from veilfed.workloads.studies.regression.steps import NewtonStep
from veilfed.workloads.studies.study import Query, Sum


class Cox(RegressionStudy):
    family, has_intercept, hidden_columns = Hazard(), False, 3

    def __init__(self, plan: Plan, sizes: Mapping[str, int], site: int = 0) -> None:
        assert isinstance(plan.study, CoxPlan)
        super().__init__(plan, sizes, site)
        self.asked = plan.study
        time = number_variable(self, Factor(self.asked.time), "study.time")
        if time.low < 0:
            raise VeilfedError(f"study.time names {time.name!r}, whose range must not go below 0.")
        used = {factor.column for term in self.formula.terms for factor in term}
        if twice := used & {self.asked.time, self.asked.event}:
            raise VeilfedError(
                f"study.formula has {twice.pop()!r}, which is the outcome. Remove it."
            )
        self.happened, read = self.event(self.asked.event, "study.event")
        self.outcomes = [time, Variable(self.asked.event, read)]

    def made_up_outcomes(self, rate: float, rows: int, random: np.random.Generator) -> np.ndarray:
        time, lives = self.outcomes[0], random.exponential(-1 / math.log1p(-rate), rows)
        return np.array([time.low + 0.8 * (time.high - time.low) * lives.clip(max=1), lives < 1])

    def _outcome(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        return np.array([values[0], self._events(values)]), 0.0

    def _events(self, values: np.ndarray) -> np.ndarray:
        """A time at the top of its range may be a later one that was clamped, so it is censored."""
        return (values[1] > 0.5) & (values[0] < self.outcomes[0].high)

    def _sketched(self) -> list[Variable]:
        """The cube root of a time is close to bell-shaped."""
        time = self.outcomes[0]
        return [replace(time, low=math.cbrt(time.low), high=math.cbrt(time.high))]

    def _sketch(self, values: np.ndarray) -> np.ndarray:
        return np.cbrt(values[:1])

    def rows_for(self, query: Query, records: Records) -> RowVectors:
        if query.name != "life table":
            return super().rows_for(query, records)
        outcomes = self._values(records)[-2:]
        return life_table_rows(query, outcomes[0], self._events(outcomes))

    def _start(
        self,
        step: NewtonStep,
        scales: list[ColumnScale],
        rate: float,
        budget: StepBudget,
        last: Sum,
    ) -> NewtonStep | Query:
        if last.query.name != "life table":
            return life_table_query(scales[0], rate * budget.units, budget)
        found = Baseline.of(last, budget)
        waves = len(found.shapes)
        centre, whitening = (
            np.append(np.zeros(waves), step.centre),
            np.eye(waves + len(step.centre)),
        )
        whitening[waves:, waves:] = step.whitening
        frame = NewtonStep(
            np.zeros_like(centre), centre, whitening, found.edges, found.hazards, found.shapes
        )
        horizon = found.horizon if budget.noise else max(found.horizon, self.outcomes[0].high)
        return replace(frame, information=rate, horizon=horizon)

    def _model(self, step: NewtonStep) -> dict[str, Any]:
        note = (
            f"The event is {self.asked.event} being {self.happened!r}. The baseline hazard is "
            f"constant within each of {count(len(step.edges), 'interval')} of {self.asked.time}."
        )
        lists = {"starts": step.edges, "offsets": step.hazards, "waves": step.shapes}
        return {"notes": [note], "baseline": {key: each.tolist() for key, each in lists.items()}}
