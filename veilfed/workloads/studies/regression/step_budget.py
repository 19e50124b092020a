"""A step's bounds and its shares of the budget, from how much noise each record has to bear.

The constants were tuned for narrow intervals on simulated data, where the width is flat around
them. None bears on privacy: the gate clips each row and noises each share, whatever they are.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from veilfed.workloads.studies.regression.families import Family
from veilfed.workloads.studies.regression.steps import MOST_SQUARE, PARTS, TAIL_REACH, NewtonStep

# Where noise matters, the bounds of the score and the information, as shares of a usual record's.
SCORE_BOUND, INFORMATION_BOUND = 0.82, 0.94
# Bounds widen while noise adds less than this to a variance, and this to the information.
CHEAP_NOISE, CHEAP_INFORMATION_NOISE = 0.2, 0.03
MOST_WIDENING = 8.0
# Without privacy, bounds start at this many times a usual record's length.
EXACT_ROOM = 30.0
# About what the last two steps have for their scores.
SCORES_SHARE = 0.6
# Of the first step and of each later one before the fit has settled: its share of the budget at a
# strain of 1, and how much of that goes to the information.
FIRST_STEP, LATER_STEP = (0.07, 0.6), (0.08, 0.45)
# Of a step's share.
TAIL_SHARE, VARIANCES_SHARE = 0.03, 0.04


@dataclass(frozen=True)
class StepBudget:
    """`noise` is that of a sum with a bound of 1 that takes the whole budget."""

    noise: float
    units: float

    def share_for(self, precision: float, bound: float, most: float) -> float:
        """What leaves noise of the deviation `precision` on the mean of values within `bound`."""
        return min(max((self.noise * bound / (self.units * precision)) ** 2, 2e-4), most)

    def strain(self, columns: int) -> float:
        """1 for 5,000 units and 10 columns at epsilon 1, with four sites' local noise."""
        return self.noise * (columns + 3) / self.units / 0.0194

    def approach_share(self, columns: int, is_first: bool) -> float:
        share, _ = FIRST_STEP if is_first else LATER_STEP
        return share * min(max(math.sqrt(self.strain(columns)), 0.4), 1.5)


def with_bounds(step: NewtonStep, family: Family, budget: StepBudget) -> NewtonStep:
    columns, information = step.size + step.waves, step.information
    if not budget.noise:
        room, usual = step.room * EXACT_ROOM, max(information, 1)
        bounds = dict.fromkeys(PARTS, room * math.sqrt(columns * usual))
        bounds["information"] = room * columns * information
        bounds["variances"] = 10 * room * math.sqrt(columns) * usual
        return replace(step, reach=0.0, bounds=_in_order(bounds))

    whitened = np.linalg.solve(step.whitening.T, step.slopes) / family.unit(step)
    variance, held = float(whitened @ whitened), budget.units * information
    step = replace(step, reach=step.long_reach or family.least_reach)
    reach, _ = family.typical(step, variance)
    cost = budget.noise**2 * columns * reach**2 / (SCORES_SHARE * held)
    widening = min(max(CHEAP_NOISE / cost, 1) ** 0.25, MOST_WIDENING)
    step = replace(step, reach=step.reach * coarse(widening))
    reach, slope = family.typical(step, variance)
    least = INFORMATION_BOUND * (columns + 2) * slope
    affordable = CHEAP_INFORMATION_NOISE * held / budget.noise
    bounds = {
        "counts": math.sqrt(2),
        "spread": MOST_SQUARE,
        "skew": 0.76,
        "tail": (TAIL_REACH - 1) * reach,
        "score": SCORE_BOUND * widening * math.sqrt(columns) * reach,
        "information": min(max(affordable, least), least * widening**2),
        "variances": 1.0,
    }
    return replace(step, bounds=_in_order(bounds))


def with_directions(step: NewtonStep, directions: np.ndarray) -> NewtonStep:
    """The variances' bound takes a score of full length along any term's direction."""
    bounds = dict(zip(PARTS, step.bounds.tolist(), strict=True))
    if not step.is_exact:
        overlaps = np.linalg.norm((directions[:, :-1] @ directions[:, :-1].T) ** 2, axis=1)
        bounds["variances"] = bounds["score"] ** 2 * overlaps.max()
    return replace(step, directions=directions, bounds=_in_order(bounds))


def with_shares(
    step: NewtonStep, family: Family, budget: StepBudget, name: str, share: float
) -> NewtonStep:
    """The score takes what the other parts leave of `share`. `name` is the query's."""
    shares = dict.fromkeys(PARTS, 0.0)
    if step.is_exact:
        asked = ["counts", "score", "information", *family.exact_checks]
        asked += ["variances"] * (name == "last")
        return replace(step, shares=_in_order(shares | dict.fromkeys(asked, share / len(asked))))

    step = replace(step, is_final=name in ("settled", "last"))
    shares["counts"] = budget.share_for(0.05, step.bound("counts"), 0.05 * share)
    precisions = {"spread": 0.12 if name == "first" else 0.06, "skew": 0.015}
    for part in family.checks:
        if part == "tail" and step.is_final:
            shares[part] = TAIL_SHARE * share
        elif part != "tail" and name != "last":
            shares[part] = budget.share_for(precisions[part], step.bound(part), 0.1 * share)
    if not step.is_final:
        shares["information"] = share * (FIRST_STEP if name == "first" else LATER_STEP)[1]
    else:
        shares["information"] = share * _information_share(step, family, budget)
    shares["variances"] = VARIANCES_SHARE * share * (name == "last")
    shares["score"] = share - sum(shares.values())
    return replace(step, shares=_in_order(shares))


def coarse(factor: float) -> float:
    """One of four values in each doubling, since a Poisson fit needs a table for each."""
    return 2 ** (round(4 * math.log2(factor)) / 4)


def _information_share(step: NewtonStep, family: Family, budget: StepBudget) -> float:
    """Where a little more for the information would narrow an interval as much as for the score."""
    held = budget.units * step.information
    error = budget.noise * step.bound("information") / held
    sampling = SCORES_SHARE * held * family.dispersion(step)
    noise = (budget.noise * step.bound("score")) ** 2 / sampling
    return min(max(error * math.sqrt((step.size + 4) * (1 + 1 / noise)), 0.1), 0.45)


def _in_order(by_part: Mapping[str, float]) -> np.ndarray:
    return np.array([by_part[part] for part in PARTS])
