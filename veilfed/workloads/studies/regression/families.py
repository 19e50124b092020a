"""What each kind of outcome makes of a linear predictor: a residual whose mean is zero.

A residual's bound, and so a record's weight, follows from the inputs alone. Weighting by the
outcome would move the estimate.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from veilfed.workloads.studies.built_in import bins_of
from veilfed.workloads.studies.regression.steps import MOST_SQUARE, TAIL_REACH, NewtonStep

# The mean of min(Z², MOST_SQUARE) for a standard normal Z.
NORMAL_SQUARE = 0.9205
MOST_PREDICTOR = 40.0


@dataclass
class Residuals:
    """`values` and their `slopes` against the predictor have a line for each interval.

    `reach` and `most_slope` bound them without a look at the outcome. `checks` are parts of a step.
    """

    values: np.ndarray
    slopes: np.ndarray
    reach: np.ndarray | float
    most_slope: np.ndarray | float
    checks: dict[str, np.ndarray] = field(default_factory=dict)


class Family:
    ratio: str | None = None
    # The parts that it checks its residuals by, with privacy and without.
    checks: tuple[str, ...] = ()
    exact_checks: tuple[str, ...] = ()
    # The least bound on a residual, in spreads.
    least_reach = 1.0

    def residuals(self, step: NewtonStep, slopes: np.ndarray, outcome: np.ndarray) -> Residuals:
        """`slopes` is the predictor without its level. A fit without privacy cuts nothing."""
        raise NotImplementedError

    def weighted(
        self, step: NewtonStep, slopes: np.ndarray, outcome: np.ndarray, squares: np.ndarray
    ) -> tuple[np.ndarray, Residuals]:
        """The greatest weights, up to 1, that keep any outcome within the step's bounds."""
        found, squares = self.residuals(step, slopes, outcome), 1 + squares
        return weights(step, found.reach * np.sqrt(squares), found.most_slope * squares), found

    def unit(self, step: NewtonStep) -> float:
        """How far the predictor moves for a step of 1."""
        return 1.0

    def information_at(self, rate: float) -> float:
        """Of a record, where this share of them have an event and no input matters."""
        return rate

    def dispersion(self, step: NewtonStep) -> float:
        """A residual's variance as a multiple of its slope, if the model holds."""
        return step.spread**2

    def curvature(self, step: NewtonStep) -> float:
        """How fast the logarithm of the information grows with the predictor."""
        return 1.0

    def coarseness(self, step: NewtonStep) -> float:
        """The share by which the model's own approximations may put a slope off."""
        return 0.0

    def typical(self, step: NewtonStep, variance: float) -> tuple[float, float]:
        """The reach and the slope of the records that tell most, given the predictor's variance."""
        raise NotImplementedError


def weights(step: NewtonStep, score: np.ndarray, information: np.ndarray) -> np.ndarray:
    """From the lengths that each record's score and information could have."""
    over = np.maximum(score / step.bound("score"), information / step.bound("information"))
    return 1 / np.maximum(over, 1)


class Gaussian(Family):
    """Huber's residual. Its bound is the same for all records, so skew moves only the intercept."""

    checks, exact_checks = ("spread", "skew", "tail"), ("spread",)
    least_reach = 1.15

    def residuals(self, step: NewtonStep, slopes: np.ndarray, outcome: np.ndarray) -> Residuals:
        plain, reach = (outcome - step.level - slopes) / step.spread, step.reach
        if step.is_exact:
            return Residuals(plain[None], np.ones((1, len(plain))), 1.0, 1.0, {"spread": plain**2})
        cut, kept = plain.clip(-reach, reach), math.erf(reach / math.sqrt(2))
        checks = {
            "spread": np.minimum(plain**2, MOST_SQUARE),
            # A mean less a median, in such proportion that an error in the level cancels.
            "skew": 0.82 * plain.clip(-2, 2) - (plain / 0.3).clip(-1, 1),
            "tail": kept * plain.clip(-TAIL_REACH * reach, TAIL_REACH * reach) - cut,
        }
        # Far from the fit few residuals are uncut, and their true slope makes a step overshoot.
        slope = (abs(plain) < reach) * 1.0 if step.is_final else np.full(len(plain), (1 + kept) / 2)
        return Residuals(cut[None], slope[None], reach, 1.0, checks)

    def unit(self, step: NewtonStep) -> float:
        return step.spread

    def dispersion(self, step: NewtonStep) -> float:
        return 1.0

    def curvature(self, step: NewtonStep) -> float:
        return 0.0

    def typical(self, step: NewtonStep, variance: float) -> tuple[float, float]:
        return step.reach, 1.0


class Binomial(Family):
    ratio = "odds ratio"

    def residuals(self, step: NewtonStep, slopes: np.ndarray, outcome: np.ndarray) -> Residuals:
        chance = 1 / (1 + _exp(-step.level - slopes))
        variance = chance * (1 - chance)
        reach = np.maximum(chance, 1 - chance)
        return Residuals((outcome - chance)[None], variance[None], reach, variance)

    def information_at(self, rate: float) -> float:
        return rate * (1 - rate)

    def curvature(self, step: NewtonStep) -> float:
        return -math.tanh(step.level / 2)

    def typical(self, step: NewtonStep, variance: float) -> tuple[float, float]:
        slope = min(step.information * _unevenness(variance), 0.24)
        return 0.5 + math.sqrt(0.25 - min(slope, 1.15 * step.information)), slope


class Poisson(Family):
    """A count is cut off around its mean, less what that takes from the mean of a Poisson count."""

    ratio, checks, least_reach = "rate ratio", ("spread", "tail"), 1.25

    def residuals(self, step: NewtonStep, slopes: np.ndarray, outcome: np.ndarray) -> Residuals:
        predictor = step.level + slopes
        mean, reach = _exp(predictor), step.reach * step.spread
        if step.is_exact:
            return Residuals((outcome - mean)[None], mean[None], 1.0, mean)
        plain, root = outcome - mean, np.sqrt(mean)
        shift, kept, uncut, square, far_shift = _look_up(_poisson_table(reach), predictor)
        low, high = _limits(mean, root, reach)
        cut, slope = plain.clip(low, high) - shift, kept * mean
        most_slope = slope
        if step.is_final:  # far from the fit most counts are cut, and those tell nothing
            most_slope = slope / uncut
            slope = most_slope * ((low <= plain) & (plain <= high))
        far = plain.clip(*_limits(mean, root, TAIL_REACH * reach)) - far_shift
        squares = np.minimum(plain**2 / (mean * self.yardstick(step) ** 2), MOST_SQUARE)
        checks = {"spread": squares - square + NORMAL_SQUARE, "tail": kept * far - cut}
        return Residuals(cut[None], slope[None], high - shift, most_slope, checks)

    def information_at(self, rate: float) -> float:
        return -math.log1p(-rate)

    def yardstick(self, step: NewtonStep) -> float:
        """The spread that squares are measured in: 1 where it will do, as the table is for that."""
        return max(1.0, step.spread / 2)

    def typical(self, step: NewtonStep, variance: float) -> tuple[float, float]:
        mean = step.information * _unevenness(variance)
        return float(_limits(mean, math.sqrt(mean), step.reach * step.spread)[1]), 1.1 * mean


class Hazard(Family):
    """A constant hazard in each interval. The outcome is a line of times and one of events.

    Only the interval of an event counts, and not its place there, so that tied times and a hazard
    that changes within an interval leave the estimate centred. An interval loses its weight as the
    fitted cumulative hazard outgrows a bound, which is known from the inputs.
    """

    ratio = "hazard ratio"

    def residuals(self, step: NewtonStep, slopes: np.ndarray, outcome: np.ndarray) -> Residuals:
        return self._up_to(step, _exp(slopes), outcome, math.inf)

    def weighted(
        self, step: NewtonStep, slopes: np.ndarray, outcome: np.ndarray, squares: np.ndarray
    ) -> tuple[np.ndarray, Residuals]:
        risks = _exp(slopes)
        squares = 1 + squares + np.sum(step.centred_waves() ** 2, axis=0).max()
        lengths = np.sqrt(squares)
        usual = np.minimum(risks * (_baseline(step)[:-1] @ np.diff(step.edges)), 1) * 0.6
        # Weights deal with a usual follow-up, and those of late intervals with a long one.
        weight = weights(step, lengths, usual * squares)
        most = np.minimum(step.bound("score") / lengths, step.bound("information") / squares)
        return weight, self._up_to(step, risks, outcome, most / weight)

    def typical(self, step: NewtonStep, variance: float) -> tuple[float, float]:
        slope = min(2 * step.information * _unevenness(variance), 1.0)
        return max(1.0, 1.1 * slope), slope

    def coarseness(self, step: NewtonStep) -> float:
        """Measured on Weibull and bathtub hazards: it grows with the events in each interval."""
        return 0.4 * min(step.information, 1) / len(step.edges)

    def _up_to(
        self, step: NewtonStep, risks: np.ndarray, outcome: np.ndarray, most: np.ndarray | float
    ) -> Residuals:
        times, events = outcome
        baseline, spans = _baseline(step), np.diff(step.edges, append=step.horizon)
        rates, whole = baseline[:, None] * risks, (baseline * spans)[:, None] * risks
        slopes = (times - step.edges[:, None]).clip(0, spans[:, None]) * rates
        values = -slopes

        rows = np.flatnonzero((events > 0) & (times <= step.horizon))
        ends = bins_of(times[rows], step.edges[1:])
        # Of the likelihood 1 - exp(-hazard). The last interval is long, so there the time counts.
        hazard, is_last = whole[ends, rows].clip(1e-100, MOST_PREDICTOR), ends == len(spans) - 1
        score = hazard / np.expm1(hazard)
        values[ends, rows] = np.where(is_last, 1 + values[ends, rows], score)
        slopes[ends, rows] = np.where(is_last, slopes[ends, rows], score * (hazard + score - 1))

        before = np.cumsum([0, *(baseline * spans)[:-1]])[:, None] * risks
        kept = ((most - before) / np.maximum(whole, 1e-100)).clip(0, 1)
        return Residuals(kept * values, kept * slopes, 1.0, most)


def _baseline(step: NewtonStep) -> np.ndarray:
    return np.exp(step.hazards) * _exp(
        step.level + step.slopes[: step.waves] @ step.centred_waves()
    )


def _exp(predictor: np.ndarray) -> np.ndarray:
    return np.exp(predictor.clip(-MOST_PREDICTOR, MOST_PREDICTOR))


def _unevenness(variance: float) -> float:
    """How much more information than the mean record those have that hold most of it."""
    return math.exp(0.75 * min(variance, 2))


def _limits(
    mean: np.ndarray | float, root: np.ndarray | float, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of a count less its mean. A small mean has a long tail, and a count of 1 is never cut."""
    high = np.maximum(reach * root + 0.7 * max(reach - 2, 0), 1 - mean)
    return -reach * np.asarray(root), high


_PREDICTORS = np.linspace(-12, 5, 1701)


@lru_cache(maxsize=64)
def _poisson_table(reach: float) -> np.ndarray:
    """By predictor: the cut residual's mean, the share of its slope that it keeps, the chance that
    it is not cut, the mean of the cut square, and that of the residual cut at the tail's end.

    Beyond the table's ends, these hardly change.
    """
    mean, (counts, chances) = np.exp(_PREDICTORS), _poisson_chances()
    plain, root = counts - mean, np.sqrt(mean)
    cut, far = (plain.clip(*_limits(mean, root, each)) for each in (reach, TAIL_REACH * reach))
    lines = cut, cut * plain / mean, cut == plain, np.minimum(plain**2 / mean, MOST_SQUARE), far
    return np.array([np.einsum("ij,ij->j", line, chances) for line in lines])


@lru_cache(maxsize=1)
def _poisson_chances() -> tuple[np.ndarray, np.ndarray]:
    """For each predictor, the counts within five deviations of its mean, and their chances."""
    mean = np.exp(_PREDICTORS)
    counts = np.maximum(mean - 60, 0).astype(int) + np.arange(128)[:, None]
    log_factorials = np.log(np.arange(counts.max() + 1).clip(1)).cumsum()
    return counts, np.exp(counts * _PREDICTORS - mean - log_factorials[counts])


def _look_up(table: np.ndarray, predictor: np.ndarray) -> np.ndarray:
    spacing = _PREDICTORS[1] - _PREDICTORS[0]
    places = np.nan_to_num((predictor - _PREDICTORS[0]) / spacing).clip(0, len(_PREDICTORS) - 1.001)
    below = places.astype(np.int64)
    first = table.take(below, axis=1)
    return first + (places - below) * (table.take(below + 1, axis=1) - first)
