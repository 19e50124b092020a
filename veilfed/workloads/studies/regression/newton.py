"""From one step's sums to the point, the whitening and the residuals' scale of the next.

Nothing here reaches the result but as the point that the last steps start from. So it may shrink
what the noise could explain, and be wrong, without making an interval dishonest.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from veilfed.workloads.studies.regression.families import NORMAL_SQUARE, Family, Poisson
from veilfed.workloads.studies.regression.noisy_matrices import without_repulsion
from veilfed.workloads.studies.regression.step_budget import coarse
from veilfed.workloads.studies.regression.steps import MOST_SQUARE, Answer, NewtonStep

# Deviations of the change in the predictor: the most that one step makes where there is a link,
# and the most, apart from noise, that a settled fit makes.
LONGEST_MOVE, SETTLED_MOVE = 1.5, 0.35
# What one deviation of a column usually does to the predictor. Noisy steps lean on this.
USUAL_EFFECT = 0.25
# The bound on an overdispersed count's residual, in spreads.
OVERDISPERSED_REACH = 4.0
# Evidence of skew or overdispersion, in deviations of the noise.
EVIDENCE = 3.0


@dataclass(frozen=True)
class Move:
    """`fresh` has a new whitening and spread. `kept` has the step's own, and can be pooled."""

    fresh: NewtonStep
    kept: NewtonStep
    length: float  # the deviation of the change in the predictor
    is_settled: bool


def move_from(
    answer: Answer, family: Family, floor: np.ndarray, earlier_share: float, stretch: float = 1.0
) -> Move:
    """`floor` is the columns' least variances, and `earlier_share` went to the scores before.

    A short move is multiplied by `stretch`.
    """
    step, share = answer.step, answer.step.share("score")
    information, mean, covariance, is_round = _geometry(answer)
    if not family.ratio:  # a point that is far off has few residuals with any slope
        information = max(information, 0.6 * answer.weight)
    scores, noise = answer.parts["score"] / information, answer.noise["score"] / information
    inverse, level = np.linalg.inv(covariance), scores[0]
    slopes = inverse @ (scores[1:] - mean * level)

    square, by_noise = slopes @ covariance @ slopes + level**2, noise**2 * (np.trace(inverse) + 1)
    scatter = math.sqrt(2 / step.size)
    by_chance = by_noise * (1 + 3 * scatter) * (1 + share / (earlier_share or share))
    spread, long_reach = _spread(answer, family, max(square - by_noise, 0), level)
    is_settled = is_round and square < SETTLED_MOVE**2 + by_chance
    is_settled &= long_reach < 1.3 * step.long_reach + 1e-9 and 0.7 < spread / step.spread < 1.4

    least_gain = 1 / (1 + earlier_share / share + (noise / USUAL_EFFECT) ** 2)
    stretch = stretch if is_settled and square < SETTLED_MOVE**2 else 1.0
    slopes *= stretch * _gain(square - level**2, (1 + 2 * scatter) * by_noise, least_gain)
    level *= stretch * _gain(level**2, 4 * noise**2, least_gain)
    curvature = family.curvature(step)
    grown = min(max(1 + curvature * level, 0.2), 20)
    if abs(curvature) > 1e-6:
        level = min(max(math.log(grown) / curvature, -3), 3)
    if family.ratio:
        slopes /= max(grown, 0.7)
        slopes /= max(math.sqrt(slopes @ covariance @ slopes) / LONGEST_MOVE, 1)
    # A plain Newton step overshoots. This one is exact for normal columns and a log link.
    tilt = curvature * covariance @ slopes
    kept = replace(
        step,
        level=step.level + family.unit(step) * (level - (mean + tilt / 2) @ slopes),
        slopes=step.slopes + family.unit(step) * step.whitening.T @ slopes,
        information=grown * information / answer.weight,
    )

    root = np.linalg.inv(step.whitening)
    centre = step.centre + root @ (mean + 0.7 * tilt)
    centre[: step.waves] = centre[: step.waves].clip(-0.5, 0.5)
    fresh = replace(
        kept,
        level=kept.level + (centre - step.centre) @ kept.slopes,
        centre=centre,
        whitening=whitening_of(root @ np.linalg.cholesky(covariance), floor, step.waves),
        spread=spread,
        long_reach=long_reach,
    )
    return Move(fresh, kept, math.sqrt(square), bool(is_settled))


def whitening_of(root: np.ndarray, floor: np.ndarray, waves: int = 0) -> np.ndarray:
    """For the covariance `root @ root.T`, with each column's variance at least its `floor`.

    A column that the others explain is not blown up, and the waves stay as they are.
    """
    variances = np.sum(root[waves:] ** 2, axis=1)
    added = np.diag(np.sqrt(np.maximum(floor - variances, 1e-9 * variances)))
    lower = np.linalg.qr(np.hstack([root[waves:], added]).T).R.T
    scales, whitening = np.linalg.norm(lower, axis=1), np.eye(len(root))
    whitening[waves:, waves:] = np.tril(np.linalg.inv(lower / scales[:, None])) / scales
    return whitening


def _geometry(answer: Answer) -> tuple[float, np.ndarray, np.ndarray, bool]:
    """The information in all, the columns' mean and covariance under it, and if they are white."""
    matrix, noise = answer.information, answer.noise["information"]
    columns, first = len(answer.step.slopes), answer.step.waves
    # The whole diagonal is a second measure of the first entry, as far as the columns are white.
    diagonal = np.mean(matrix.diagonal())
    trust = noise**2 / (noise**2 + (0.15 * diagonal) ** 2)
    information = max(matrix[0, 0] + trust * (diagonal - matrix[0, 0]), 2 * noise)
    mean, noise = matrix[1:, 0] / information, noise / information / math.sqrt(2)
    mean *= _gain(mean @ mean, noise**2 * columns, 0.2)

    values, vectors = np.linalg.eigh(matrix[1:, 1:] / information - np.outer(mean, mean))
    values = without_repulsion(values, noise)
    edge = noise * math.sqrt(columns)  # half of how far noise alone spreads the eigenvalues
    own = np.linalg.eigvalsh((vectors * values @ vectors.T)[first:, first:])
    is_round = all(own > 0.3 - edge) and all(own < 3 + edge) and mean[first:] @ mean[first:] < 1
    values = np.maximum(values, min(max(1.2 * edge, 1e-6), 0.7))
    # Without noise, a direction that stays flat has no records, and more steps would not help.
    return information, mean, vectors * values @ vectors.T, is_round or answer.step.is_exact


def _gain(square: float, noise: float, least: float) -> float:
    """James and Stein's share of a noised vector, from its squared length and the noise's."""
    return max(1 - noise / square, least) if square > noise else least


def _spread(answer: Answer, family: Family, moved: float, level: float) -> tuple[float, float]:
    """The residuals' scale once the predictor has moved, and the reach that a long tail needs."""
    step = answer.step
    if "spread" not in answer.parts:
        return step.spread, step.long_reach
    mean = answer.parts["spread"][0] / answer.weight
    if step.is_exact:
        return step.spread * math.sqrt(max(mean - moved, 0.01 * mean, 1e-4)), 0.0
    noise = math.hypot(answer.noise["spread"] / answer.weight, 1.2 / math.sqrt(answer.weight))

    if isinstance(family, Poisson):
        yardstick = family.yardstick(step)
        seen, misfit = _variance(max(mean, 2 * noise)), moved * step.information / yardstick**2
        left = max(seen - misfit, 0.15 * seen)
        is_over = yardstick > 1 or left > 1.05 + 1.4 * EVIDENCE * noise + misfit / 2
        spread = max(coarse(yardstick * math.sqrt(left)), 1.0) if is_over else 1.0
        # A first step's residuals can be large by the offset or the level alone.
        is_long = answer.name != "first" and (is_over or _has_tail(answer))
        reach = OVERDISPERSED_REACH * is_long
    else:  # too small a spread does more harm than too large a one
        seen, misfit = _variance(max(mean + noise / 2, 2 * noise)), moved
        gain = _gain((mean - NORMAL_SQUARE) ** 2 + moved, noise**2, 0.5)
        spread = step.spread * max(seen - 0.9 * misfit, 0.15 * seen) ** (gain / 2)
        reach = _reach_for_skew(answer, 0.01 + 0.6 * abs(level * math.log(seen)))
    if misfit > 0.3 * seen:  # the residuals still show the model, and not themselves
        return spread, step.long_reach
    if step.long_reach or reach:
        spread = max(spread, step.spread * (2 if step.long_reach and _has_tail(answer) else 0.84))
    return spread, max(step.long_reach, reach)


def _reach_for_skew(answer: Answer, allowance: float) -> float:
    """0 for no skew, and about 6 for exponential residuals. A wrong level explains `allowance`."""
    skew = abs(answer.parts["skew"][0]) / answer.weight
    noise = math.hypot(answer.noise["skew"] / answer.weight, 0.5 / math.sqrt(answer.weight))
    return min(2 + 22 * skew, 8) if skew > EVIDENCE * noise + allowance else 0.0


def _has_tail(answer: Answer) -> bool:
    if "tail" not in answer.parts:
        return False
    sampling = 0.15 * answer.step.bound("tail") * math.sqrt(answer.weight)
    return abs(answer.parts["tail"][0]) > 1.1 * EVIDENCE * math.hypot(
        answer.noise["tail"], sampling
    )


def _variance(cut_square: float) -> float:
    """Of normal residuals whose squares, cut off, have this mean."""
    return float(np.interp(cut_square, *_cut_squares()))


@cache
def _cut_squares() -> tuple[np.ndarray, np.ndarray]:
    z, variances = np.arange(0.01, 5, 0.02), np.geomspace(0.02, 25, 60)
    chances = np.exp(-(z**2) / 2)
    return chances @ np.minimum(np.outer(z**2, variances), MOST_SQUARE) / chances.sum(), variances
