"""A classifier's last rounds, which make its chances agree with how often each outcome comes.

Clipping cuts short the gradients of surprising records, so a private model is too sure of itself
and understates rare outcomes. In these rounds the model stands still, and the sites' private steps
sum the residuals of a logistic regression on its logits. That gives one slope, and an offset for
each class. Each step is shrunk as in a Kalman filter, so that noise alone changes little.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from secure_agg.fixed_point import MAX_BOUND
from veilfed.agreement.terms import RunTerms
from veilfed.data.metrics import sigmoid, softmax, worst_squared_error
from veilfed.models.output_line import OutputLine
from veilfed.workloads.base import SERVER, RoundSum, State

LINE, CENTRE, BEGUN = (f"calibration/{name}" for name in ("line", "centre", "begun"))
INFORMATION, POOLED, HEARD = (
    f"{SERVER}calibration/{name}" for name in ("information", "pooled", "heard")
)
# A few sites' outcomes can be far from the whole's. A step waits for this share, or for so many.
HEARD_SHARE, HEARD_SITES = 0.75, 20
# For the slope, a logit counts up to this far from the centre.
REACH = 2.5
# A row's derivatives are small where its residual can be large, so they cost little of its length.
DERIVATIVE_SCALE = 2.0
# How far off a model is thought to be beforehand: in its log slope, and in an offset. Clipping
# shifts a class the more, the further its logits lie from 0.
SLOPE_DOUBT, OFFSET_DOUBT, DOUBT_PER_LOGIT = 0.3, 0.25, 0.3
# A Newton step misses by about this share of its length.
STEP_ERROR = 0.3
# Room in the fixed-point grid for a site's mean, against a row's length and the noise.
MOST_MEAN = 32


class _Means(NamedTuple):
    """Of the rows' residuals and their derivatives. The first four have a value for each logit."""

    residuals: np.ndarray
    curvature: np.ndarray
    off_centre: np.ndarray
    overlap: np.ndarray  # how an offset moves `tilt`
    tilt: float  # the residuals times the bounded logits
    spread: float  # how the slope moves `tilt`


def line_in(state: State) -> OutputLine | None:
    return OutputLine(float(state[LINE][0]), state[LINE][1:]) if LINE in state else None


def has_begun(state: State) -> bool:
    return BEGUN in state and bool(state[BEGUN][0])


class Calibration:
    """`taken` are the lengths of the run's other vectors. Its own is told apart by its length."""

    def __init__(self, terms: RunTerms, taken: Collection[int] = ()) -> None:
        self._terms, self._task = terms, terms.plan.task
        self._outputs = len(self._task.classes or ())
        self._softmax = self._task.kind == "classification" and self._outputs > 2
        binary = self._task.kind == "classification" and self._outputs == 2
        self._logits = 1 if binary else self._outputs
        least = 4 * self._logits + 2
        self.size = min({least, least + 1, least + 2}.difference(taken))
        self.rounds = terms.plan.training.calibration_rounds or 0

    def start(self, weights: list[float] | None) -> State:
        """Training with class `weights` raises the odds by known factors, which are taken out."""
        training = self._terms.plan.training
        if training.calibration_rounds is None or not (training.calibration_rounds or weights):
            return {}
        factors = np.array(weights or [1.0] * self._outputs)
        return {
            LINE: np.append(1.0, -np.log(factors / factors.min())),
            CENTRE: np.zeros(self._logits),
            BEGUN: np.zeros(1),
            INFORMATION: np.zeros(self._logits + 1),
            POOLED: np.zeros(self.size),
            HEARD: np.zeros(len(self._terms.sizes)),
        }

    def begun(self, state: State, rounds_done: int, model: np.ndarray) -> State:
        """The state after a round of training, with its final `model` if calibration is next."""
        is_next = self.rounds and rounds_done + self.rounds == self._terms.plan.rounds
        return state | {"model": model, BEGUN: np.ones(1)} if is_next else state

    def mean_bound(self) -> float:
        noise, _ = self._noise([min(self._terms.sizes, key=self._terms.sizes.__getitem__)])
        return min(self._terms.demand.sensitivity * MOST_MEAN * (1 + noise), MAX_BOUND)

    def rows(self, state: State, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each is weighted by its inputs alone, to a length of at most 1 whatever its label."""
        line = line_in(state)
        assert line
        logits = line.applied(outputs.astype(np.float64))
        if self._softmax:
            chances, truths = softmax(logits), targets[:, None] == np.arange(self._logits)
            logits = logits - state[CENTRE]
            bounded = ((logits - logits.max(axis=1, keepdims=True)) / REACH).clip(-1, 0)
            logits, bounded = (x - _row_sums(chances * x) for x in (logits, bounded))
            longest = worst_squared_error(chances) + (bounded**2).max(axis=1, keepdims=True)
            variances = chances
        else:
            logits = logits if self._logits == self._outputs else np.diff(logits)
            chances, truths = sigmoid(logits), targets.reshape(logits.shape)
            logits = logits - state[CENTRE]
            bounded = (logits / REACH).clip(-1, 1) / math.sqrt(self._logits)
            farthest = np.maximum(chances, 1 - chances)
            longest = _row_sums(farthest**2) + _row_sums(farthest * np.abs(bounded)) ** 2
            variances = chances * (1 - chances)
        residuals, off_centre = truths - chances, variances * logits / REACH
        each = DERIVATIVE_SCALE * np.hstack(
            [chances * (1 - chances), off_centre, variances * bounded]
        )
        spread = DERIVATIVE_SCALE * _row_sums(off_centre * bounded)
        rows = np.hstack([residuals, each, _row_sums(residuals * bounded), spread])
        rows /= np.sqrt(longest + _row_sums(each**2) + spread**2)
        return np.pad(rows, ((0, 0), (0, self.size - rows.shape[1])))

    def apply(self, state: State, mean_row: np.ndarray, summed: RoundSum) -> State:
        sizes = self._terms.sizes
        heard = state[HEARD] + np.isin(list(sizes), summed.sites)
        pooled = state[POOLED] + mean_row * sum(sizes[site] for site in summed.sites)
        enough = np.count_nonzero(heard) >= min(HEARD_SHARE * len(sizes), HEARD_SITES)
        if not (enough or summed.round == self._terms.plan.rounds):
            return state | {POOLED: pooled, HEARD: heard}
        sites = np.repeat(list(sizes), heard.astype(int)).tolist()
        state = self._stepped(state, pooled / (heard @ list(sizes.values())), sites)
        return state | {POOLED: np.zeros_like(pooled), HEARD: np.zeros_like(heard)}

    def _stepped(self, state: State, mean_row: np.ndarray, sites: list[str]) -> State:
        """A site is listed once for each of its sums."""
        means, (noise, draws) = self._means(mean_row), self._noise(sites)
        blur = noise / DERIVATIVE_SCALE
        curvature = np.maximum(means.curvature - blur, 0)
        if self._softmax:  # what one class gains, the others lose
            curvature = curvature / np.maximum(1 - curvature / (curvature.sum() or 1), 0.5)
        inverse = curvature / (curvature**2 + (2 * blur) ** 2 + 1e-18)
        # About this centre, the slope and the offsets can be found apart.
        move, leak = means.off_centre * inverse, means.overlap * inverse
        centre = state[CENTRE] + move
        tilt = means.tilt - leak @ means.residuals
        spread = max(means.spread - means.overlap @ move - REACH * blur, 0)

        gains = np.append(curvature, spread)
        doubts = np.append(OFFSET_DOUBT + DOUBT_PER_LOGIT * np.abs(centre), SLOPE_DOUBT)
        # Beside the noise, chance picks the records of a step and the sites of a cohort.
        unseen = 1 / len(set(sites)) - 1 / len(self._terms.sizes)
        variances = noise**2 * np.append(np.ones(self._logits), 1 + leak @ leak)
        variances += unseen * gains**2 + gains / draws + (blur * doubts) ** 2 + 1e-18
        information = state[INFORMATION] + gains**2 / variances
        steps = gains * np.append(means.residuals, tilt) / variances / (information + doubts**-2)
        # Far from the answer, Newton's method overshoots. For a rare class this step is exact.
        steps = np.sign(steps) * np.log1p(np.abs(steps))

        factor, line = math.exp(steps[-1]), state[LINE]
        shifts = np.pad(steps[:-1] - (factor - 1) * centre, (len(line) - self._logits, 0))
        return state | {
            LINE: factor * line + shifts,
            CENTRE: centre + steps[:-1],
            INFORMATION: information / (1 + information * (STEP_ERROR * steps) ** 2),
        }

    def _means(self, means: np.ndarray) -> _Means:
        count = self._logits
        residuals, *each = means[: 4 * count].reshape(4, count)
        curvature, off_centre, overlap = np.divide(each, DERIVATIVE_SCALE)
        tilt, spread = means[4 * count : 4 * count + 2]
        return _Means(
            residuals,
            curvature,
            REACH * off_centre,
            overlap,
            tilt,
            REACH * spread / DERIVATIVE_SCALE,
        )

    def _noise(self, sites: list[str]) -> tuple[float, float]:
        """The noise on each mean from these sites, and how many units they are expected to draw."""
        variance = draws = total = 0.0
        for site in sites:
            terms, size = self._terms.site(site), self._terms.sizes[site]
            mechanism = terms.train
            variance += (mechanism.noise_std / mechanism.sampling_rate) ** 2 / terms.steps
            draws, total = draws + mechanism.sampling_rate * terms.steps * size, total + size
        return math.sqrt(variance) / total / self._terms.demand.sensitivity, draws


def _row_sums(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=1, keepdims=True)
