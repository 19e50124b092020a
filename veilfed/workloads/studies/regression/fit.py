"""What `glm` and `cox` share. They count the units, find the columns' scales, and take steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.data.table import listing
from veilfed.plan.formula import parse_formula
from veilfed.plan.plan import Plan
from veilfed.plan.regression import QUERIES, RegressionPlan
from veilfed.workloads.studies.built_in import BuiltInStudy, declined
from veilfed.workloads.studies.intervals import CONFIDENCE
from veilfed.workloads.studies.regression.design import Design, Variable
from veilfed.workloads.studies.regression.families import Family
from veilfed.workloads.studies.regression.inference import Estimates, PooledSteps
from veilfed.workloads.studies.regression.newton import whitening_of
from veilfed.workloads.studies.regression.scales import ColumnScale, Scales
from veilfed.workloads.studies.regression.step_budget import StepBudget
from veilfed.workloads.studies.regression.step_rows import step_rows
from veilfed.workloads.studies.regression.step_sequence import STEP_NAMES, StepSequence
from veilfed.workloads.studies.regression.steps import Answer, NewtonStep
from veilfed.workloads.studies.study import OnFailure, Query, Sum

COUNT_SHARE = 0.008
# The first histograms take from the least to the most share, for this noise on a bin's share.
LEAST_SCALES_SHARE, MOST_SCALES_SHARE, SCALES_PRECISION = 0.004, 0.1, 0.05
# A strain of 1 is that of 5,000 records and 10 columns at epsilon 1.
MOST_STRAIN = 4.5
# The result's own Newton step may change the predictor by this deviation, or without privacy this.
MOST_LAST_MOVE, MOST_EXACT_MOVE = 1.0, 0.001
# And one category's effect by this much, or by two standard errors.
MOST_GROUP_MOVE = 0.5

REMEDY = "Use fewer terms, more records or a larger epsilon."
NOT_CONVERGED = (
    "The fit does not converge. Some terms may predict the outcome perfectly: drop or merge them."
)
SITES_CHANGED = "Sites dropped out or came back too late for the fit to settle. Run it again."


class RegressionStudy(BuiltInStudy, ABC):
    """A row's values are those of the design's variables, and then those of the `outcomes`."""

    family: Family
    outcomes: list[Variable]
    has_intercept = True
    # How many columns the rest of the model costs as much as.
    hidden_columns = 0

    def __init__(self, plan: Plan, sizes: Mapping[str, int], site: int) -> None:
        super().__init__(plan, sizes, site)
        assert isinstance(plan.study, RegressionPlan)
        self.formula = parse_formula(plan.study.formula)
        self.design = Design(self, self.formula.terms, list(sizes) * plan.study.site_effects)
        self.units = "persons" if plan.task.id else "records"

    @abstractmethod
    def made_up_outcomes(self, rate: float, rows: int, random: np.random.Generator) -> np.ndarray:
        """Values that no input explains, with an event in this share of the rows."""

    @abstractmethod
    def _outcome(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """From the outcomes' values: what the family reads, and the offset."""

    @abstractmethod
    def _events(self, values: np.ndarray) -> np.ndarray:
        """From the same: the rows that the first query counts as events."""

    @abstractmethod
    def _sketch(self, values: np.ndarray) -> np.ndarray:
        """From the same: the values of `_sketched`."""

    @abstractmethod
    def _sketched(self) -> list[Variable]:
        """The variables of the outcome whose scales the first step needs."""

    @abstractmethod
    def _start(
        self,
        step: NewtonStep,
        scales: list[ColumnScale],
        rate: float,
        budget: StepBudget,
        last: Sum,
    ) -> NewtonStep | Query:
        """The first step with its level, and a guess of its spread, or what to ask before it."""

    @abstractmethod
    def _model(self, step: NewtonStep) -> dict[str, Any]:
        """The "notes" that a reader needs of this model, and anything else for the result."""

    def selects(self, records: Records) -> np.ndarray:
        return super().selects(records) & np.isfinite(self._values(records)).all(axis=0)

    def features(self, deployed: bool, module: Any) -> Callable[[Records], Records]:
        return lambda records: replace(records, inputs={"values": self._values(records).T})

    def width(self, query: Query) -> int:
        """Less than it is: cells are filled one at a time, which is fast only for many rows."""
        return max(query.size // 6, 1)

    def contributions(self, query: Query, records: Records, on_failure: OnFailure) -> RowVectors:
        return self.rows_for(query, records)

    def rows_for(self, query: Query, records: Records) -> RowVectors:
        values, count = self._values(records), len(self.design.variables)
        inputs, outcomes = values[:count], values[count:]
        if query.name == "count":
            return RowVectors(np.ones((len(records), 1)), self._events(outcomes)[:, None] * 1)
        if query.name == "scales":
            return self._scales.contributions(query, np.vstack([inputs, self._sketch(outcomes)]))
        step, matrix = NewtonStep.of(query), self.design.matrix(inputs, self.site)
        return RowVectors(step_rows(step, self.family, matrix, *self._outcome(outcomes), records).T)

    def ask(self, sums: Sequence[Sum]) -> Query | None:
        if not sums:
            return Query(2, 1.0, COUNT_SHARE, "count")
        if len(sums) == QUERIES or self._too_few(sums):
            return None
        budget, columns = self._budget(sums), len(self.design.names)
        # A rare category is not scaled up so far that its records lose their weight.
        floor = math.sqrt(min(max(budget.strain(columns), 1e-3), 1)) / (columns + 6)
        sequence = StepSequence(self.family, budget, floor * self.design.is_indicator)
        if answers := self._answers(sums):
            return sequence.after(answers, 1 - sum(each.query.share for each in sums))
        histograms = [each for each in sums if each.query.name == "scales"]
        if windows := self._scales.windows(histograms):
            most, least = MOST_SCALES_SHARE / len(sums), LEAST_SCALES_SHARE / len(sums)
            share = budget.share_for(SCALES_PRECISION, math.sqrt(len(windows)), most)
            return self._scales.query(windows, max(share, least))

        scales, count = self._scales.found(histograms), len(self.design.variables)
        centre, root = self.design.moments(scales[:count])
        step = NewtonStep(np.zeros_like(centre), centre, whitening_of(root, sequence.floor))
        others, events = np.maximum(sums[0].values, sums[0].noise + 0.5)
        start = self._start(step, scales[count:], events / (others + events), budget, sums[-1])
        return start if isinstance(start, Query) else sequence.first(start)

    def result(self, sums: Sequence[Sum]) -> dict[str, Any]:
        if sums and (reason := self._too_few(sums)):
            return declined(reason)
        if not sums or sums[-1].query.name != "last":
            ended = "The run ended before the fit's last query. Run it again."
            return declined(NOT_CONVERGED if len(sums) == QUERIES else ended)
        # Other sites may have other estimates, so only the steps of the last one's sites count.
        before, last = self._answers(sums)[-2:]
        can_pool = before.name == "settled" and before.sites == last.sites
        pooled = PooledSteps([before, last] if can_pool else [last], self.family)
        found = pooled.estimates(has_persons=bool(self.plan.task.id))
        if self.family.ratio:
            # A group with no events has no finite effect. Each step moves it by about 1.
            slopes = slice(1 + pooled.step.waves, None)
            runs_off = abs(pooled.moves) > np.maximum(MOST_GROUP_MOVE, 2 * found.errors)
            found.is_supported[slopes] &= ~(runs_off[slopes] & self.design.stands_alone)
        if reason := self._objection(pooled, found, before.sites == last.sites):
            return declined(reason)
        table, model = self._table(found, pooled.step.waves), self._model(pooled.step)
        notes = [self._counted(sums), *model["notes"], *self._gaps(table, last.sites)]
        return model | {
            "table": table,
            "notes": notes,
            "declined": None,
            "ratio": self.family.ratio,
        }

    @property
    def _scales(self) -> Scales:
        return Scales([*self.design.variables, *self._sketched()])

    def _values(self, records: Records) -> np.ndarray:
        if isinstance(records.inputs, dict) and "values" in records.inputs:
            return np.ascontiguousarray(records.inputs["values"].T)
        return np.array([each.read(records) for each in (*self.design.variables, *self.outcomes)])

    def _answers(self, sums: Sequence[Sum]) -> list[Answer]:
        steps = [each for each in sums if each.query.name in STEP_NAMES]
        return [Answer.of(each, max(self.sizes.values())) for each in steps]

    def _count(self, sums: Sequence[Sum]) -> tuple[float, float]:
        """The units at the sites that were last counted, and the deviation of that figure."""
        counts = [(sums[0].sites, sums[0].values.sum(), max(sums[0].noise * math.sqrt(2), 1e-3))]
        counts += [(each.sites, each.units, each.noise["counts"]) for each in self._answers(sums)]
        values, noises = np.array([each[1:] for each in counts if each[0] == counts[-1][0]]).T
        return float(np.average(values, weights=noises**-2)), float(np.sum(noises**-2) ** -0.5)

    def _budget(self, sums: Sequence[Sum]) -> StepBudget:
        units, doubt = self._count(sums)
        return StepBudget(sums[-1].unit_noise, max(units, doubt, 1))

    def _too_few(self, sums: Sequence[Sum]) -> str | None:
        (units, doubt), terms = self._count(sums), len(self.design.names) + self.has_intercept
        # Beyond this strain the information that happens to look large is mostly noise, and its
        # intervals are too narrow. A fit gets the benefit of the doubt only until its last step.
        most = max(units + 2 * doubt * (sums[-1].query.name != "last"), 1)
        columns = len(self.design.names) + self.hidden_columns
        strain = replace(self._budget(sums), units=most).strain(columns)
        if strain < MOST_STRAIN and most > terms + 0.5:
            return None
        return (
            f"The sums show too few complete {self.units} for {terms} terms: about "
            f"{_rounded(units, doubt):,}. {REMEDY}"
        )

    def _objection(self, pooled: PooledSteps, found: Estimates, same_sites: bool) -> str | None:
        asked = found.is_supported[1 + pooled.step.waves :][: self.design.own_terms]
        supported = np.mean(asked if len(asked) else found.is_supported[0])
        if pooled.step.is_exact:
            if pooled.answers[-1].shortened or pooled.move_length > MOST_EXACT_MOVE:
                return NOT_CONVERGED if same_sites else SITES_CHANGED
            return None if supported else "The records cannot tell these terms apart. Drop some."
        if supported < 0.5:
            return (
                f"The sums show too few {self.units} or events to tell these terms apart through "
                f"the noise. {REMEDY}"
            )
        if pooled.move_length > MOST_LAST_MOVE:
            unsettled = f"The fit had not settled when its budget ran out. {REMEDY}"
            return unsettled if same_sites else SITES_CHANGED
        return None

    def _table(self, found: Estimates, waves: int) -> list[dict[str, Any]]:
        from scipy.special import stdtr, stdtrit

        values, freedom = found.values, np.minimum(found.freedom, 1e12)
        margins = stdtrit(freedom, (1 + CONFIDENCE) / 2) * found.errors
        figures = {"estimate": values, "low": values - margins, "high": values + margins}
        figures["p"] = 2 * stdtr(freedom, -abs(values) / np.maximum(found.errors, 1e-200))
        figures["error"] = found.errors
        if self.family.ratio:
            names = {"ratio": "estimate", "ratio_low": "low", "ratio_high": "high"}
            figures |= {name: np.exp(np.minimum(figures[of], 700)) for name, of in names.items()}
        terms = [(0, "Intercept")] * self.has_intercept + [*enumerate(self.design.names, 1 + waves)]
        return [
            {"term": name}
            | {
                k: float(each[at]) if found.is_supported[at] else None
                for k, each in figures.items()
            }
            for at, name in terms
        ]

    def _counted(self, sums: Sequence[Sum]) -> str:
        about = "about " if sums[-1].noise else ""
        return f"From {about}{_rounded(*self._count(sums)):,} {self.units} with no missing value."

    def _gaps(self, table: list[dict[str, Any]], sites: Sequence[str]) -> list[str]:
        notes = [f"Each site is compared with {name}." for name in self.design.sites[:1]]
        if absent := [site for site in self.sizes if site not in sites]:
            notes.append(f"These figures lack {listing(absent)}, which missed the last query.")
        if hidden := [row["term"] for row in table if row["estimate"] is None]:
            notes.append(
                f"No figure for {listing(hidden)}: too few {self.units} or events set it apart "
                "from the other terms. If it is a category, check that the sites spell it that way."
            )
        return notes


def _rounded(count: float, doubt: float) -> int:
    """To the digits that the noise leaves."""
    return int(round(max(count, 0), -max(math.floor(math.log10(doubt)), 0)))
