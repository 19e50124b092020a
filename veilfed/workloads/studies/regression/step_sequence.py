"""Which step of a regression follows which.

first, approach   Newton steps on small shares, each of which also whitens the columns anew
settled           a step on about a third of what is left, in the frame that is then kept
last              a step on the rest, with the sandwich. The result rests on these two
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from veilfed.plan.regression import QUERIES
from veilfed.workloads.studies.regression.families import Family
from veilfed.workloads.studies.regression.inference import PooledSteps
from veilfed.workloads.studies.regression.newton import move_from
from veilfed.workloads.studies.regression.step_budget import (
    StepBudget,
    with_bounds,
    with_directions,
    with_shares,
)
from veilfed.workloads.studies.regression.steps import Answer, NewtonStep
from veilfed.workloads.studies.study import Query

STEP_NAMES = ("first", "approach", "settled", "last")
SETTLED_SHARE = 0.35
# The last two steps keep at least this share of the whole budget, and the last alone this.
FINAL_SHARE, LAST_SHARE = 0.45, 0.3
# Without privacy: the change in the predictor after which the next one is too small to matter,
# and the share that each step is said to take.
CONVERGED_MOVE, EXACT_SHARE = 0.003, 0.8 / QUERIES


@dataclass(frozen=True)
class StepSequence:
    """`floor` is the least variance that whitening assumes of each column."""

    family: Family
    budget: StepBudget
    floor: np.ndarray

    def first(self, step: NewtonStep) -> Query:
        share = self.budget.approach_share(len(step.slopes), is_first=True)
        return self._query(with_bounds(step, self.family, self.budget), "first", share)

    def after(self, answers: Sequence[Answer], left: float) -> Query | None:
        """`left` is the share of the budget that is unspent."""
        *earlier, answer = answers
        if answer.step.is_exact:
            return self._after_exact(answer)
        if answer.name == "last":
            return None
        # The last step overshoots, so that the mean of the two points is the best guess.
        stretch = 1 / (1 - SETTLED_SHARE) if answer.name == "settled" else 1.0
        spent = sum(each.step.share("score") for each in earlier)
        move = move_from(answer, self.family, self.floor, spent, stretch)
        if answer.name == "settled" and (move.is_settled or left / stretch < LAST_SHARE):
            directions = PooledSteps([answer], self.family).directions()
            return self._query(with_directions(move.kept, directions), "last", left)
        step = with_bounds(move.fresh, self.family, self.budget)
        share = self.budget.approach_share(len(step.slopes), is_first=False)
        if (move.is_settled and earlier) or left - share < FINAL_SHARE:
            return self._query(step, "settled", left * SETTLED_SHARE)
        return self._query(step, "approach", share)

    def _after_exact(self, answer: Answer) -> Query | None:
        """Plain Newton steps, whose bounds grow until they touch no record."""
        if answer.name == "last" and not answer.shortened:
            return None
        move, pooled = (
            move_from(answer, self.family, self.floor, 0),
            PooledSteps([answer], self.family),
        )
        if pooled.move_length < CONVERGED_MOVE and move.is_settled and not answer.shortened:
            return self._query(with_directions(move.kept, pooled.directions()), "last", 0)
        step = move.fresh
        # Far from the fit, a few long records may be the point's fault. Wide bounds cost digits.
        if answer.shortened > (0 if pooled.move_length < 0.1 else 0.02 * answer.units):
            step = replace(step, room=4 * step.room)
        return self._query(with_bounds(step, self.family, self.budget), "approach", 0)

    def _query(self, step: NewtonStep, name: str, share: float) -> Query:
        share = EXACT_SHARE if step.is_exact else share
        return with_shares(step, self.family, self.budget, name, share).query(name)
