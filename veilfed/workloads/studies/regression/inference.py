"""Estimates and their variances from a regression's last steps.

A variance has three parts: the sampling of units, by a sandwich; the noise in the scores; and
the noise in the information matrix, which misdirects the last move. That noise also makes the
variance itself uncertain, and Student's t allows for it. A survival model adds a fourth part,
for its coarse baseline.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veilfed.workloads.studies.regression.families import Family
from veilfed.workloads.studies.regression.noisy_matrices import inverses, product_variances
from veilfed.workloads.studies.regression.steps import Answer, NewtonStep

# A term gets no figure if its standard error is itself uncertain by more than this share. Without
# privacy the doubt is from rounding alone, and shows a column that the others explain.
MOST_DOUBT, MOST_EXACT_DOUBT = 0.36, 0.05
# What is known beforehand of a sandwich as a share of the model's variance, for records and for
# persons: its mean, and its deviation from study to study. It varies less from term to term.
SANDWICH = {False: (0.85, 0.35), True: (0.65, 0.45)}
SANDWICH_BY_TERM = 0.2


@dataclass(frozen=True)
class Estimates:
    """For the intercept, and then for each slope."""

    values: np.ndarray
    errors: np.ndarray
    freedom: np.ndarray | float  # Student's degrees of freedom
    is_supported: np.ndarray


class PooledSteps:
    """Steps that share a whitening and bounds. Their scores are linear in one estimate, so least
    squares gives it: a Newton step from their weighted mean point, with their weighted mean sums.
    """

    def __init__(self, answers: Sequence[Answer], family: Family) -> None:
        self.answers, self.family, self.step = answers, family, answers[-1].step
        self._score, self._score_noise = self._mean("score")
        self._tail, self._tail_noise = self._mean("tail")
        weights, noise = self._weights("information")
        self._information = np.tensordot(weights, [each.information for each in answers], 1)
        self._noise = noise / math.sqrt(2)  # off the diagonal
        self._total = max(self._information[0, 0], noise)
        self._plain_inverse, inverse = inverses(self._information, self._noise)
        self._move = inverse @ self._score

        # From whitened coordinates to the terms.
        self._contrasts = np.eye(self.step.size)
        self._contrasts[1:, 1:] = self.step.whitening.T
        self._contrasts[0] -= self.step.centre @ self._contrasts[1:]
        self._contrasts *= family.unit(self.step)
        # How the score and the tail move each term. The tail belongs to the intercept alone.
        self._levers, self._tail_levers = self._contrasts @ inverse, np.zeros(self.step.size)
        if self._tail_noise:
            self._tail_levers[0] = family.unit(self.step) / self._total

    def directions(self) -> np.ndarray:
        """For the step that is to measure the sandwich."""
        both = np.column_stack([self._levers, self._tail_levers])
        return both / np.linalg.norm(self._levers, axis=1, keepdims=True)

    @property
    def move_length(self) -> float:
        """The deviation of the change in the predictor, over the records that tell most."""
        return math.sqrt(max(self._move @ self._information @ self._move, 0) / self._total)

    @property
    def moves(self) -> np.ndarray:
        return self._contrasts @ self._move

    def estimates(self, has_persons: bool) -> Estimates:
        start = self._weights("score")[0] @ [_terms(each.step) for each in self.answers]
        values = start + self.moves + self._tail_levers * self._tail
        model = np.sum(self._levers * self._contrasts, axis=1)
        if self.step.is_exact:
            ratios, freedom = self._textbook(has_persons)
            is_supported = self._doubts(np.ones_like(model)) < MOST_EXACT_DOUBT
            return Estimates(values, np.sqrt(ratios * model), freedom, is_supported)

        ratios, ratio_doubts = self._sandwich(has_persons)
        variances = (
            ratios * model
            + self._score_noise**2 * np.sum(self._levers**2, axis=1)
            + (self._tail_noise * self._tail_levers) ** 2
            + product_variances(self._levers, self._move, self._noise)
            + (self.family.coarseness(self.step) * values) ** 2
        )
        doubts = self._doubts(ratios)
        all_doubts = np.hypot(doubts, ratio_doubts * model / variances / 2)
        return Estimates(values, np.sqrt(variances), 0.5 / all_doubts**2, doubts < MOST_DOUBT)

    def _weights(self, part: str) -> tuple[np.ndarray, float]:
        """Those of the least noisy mean of a part, and that mean's noise."""
        precisions = np.array([each.noise[part] for each in self.answers]) ** -2
        return precisions / precisions.sum(), float(precisions.sum() ** -0.5)

    def _mean(self, part: str) -> tuple[np.ndarray, float]:
        if part not in self.answers[-1].parts:
            return np.zeros(1), 0.0
        weights, noise = self._weights(part)
        return weights @ [each.parts[part] for each in self.answers], noise

    def _doubts(self, ratios: np.ndarray) -> np.ndarray:
        """By the delta method: the share of each standard error that the information's noise is."""
        levers = self._contrasts @ self._plain_inverse
        pulls = ratios[:, None] * levers + self._score_noise**2 * levers @ self._plain_inverse
        variances = np.sum(self._contrasts * pulls, axis=1)
        return np.sqrt(product_variances(levers, pulls, self._noise)) / variances

    def _measured_ratios(self) -> tuple[np.ndarray, np.ndarray]:
        """The sandwich as a share of the model's variance, and the deviation of its noise."""
        last, directions = self.answers[-1], self.step.directions[:, :-1]
        model = np.maximum(np.sum(directions @ self._information * directions, axis=1), self._noise)
        return last.parts["variances"] / model, last.noise["variances"] / model

    def _sandwich(self, has_persons: bool) -> tuple[np.ndarray, np.ndarray]:
        """Those shares and their doubts. Where noise hides one, it leans on the others."""
        measured, noise = self._measured_ratios()
        usual, overall = np.array(SANDWICH[has_persons]) * self.family.dispersion(self.step)
        # What is expected gives way where the sandwich is clearly larger, or clearly uneven.
        mean = np.average(measured, weights=noise**-2)
        size = max(1, (mean - 2 * np.sum(noise**-2) ** -0.5) / usual)
        scatter = np.average((measured - mean) ** 2 - 1.5 * noise**2, weights=noise**-4)
        by_term = max((SANDWICH_BY_TERM * usual * size) ** 2, scatter)
        prior = (overall * size) ** 2 + by_term * np.eye(len(measured))
        gain = prior @ np.linalg.inv(prior + np.diag(noise**2))
        doubts = np.sqrt(np.maximum(np.diag(prior - gain @ prior), 1e-12))
        return np.maximum(usual + gain @ (measured - usual), doubts), doubts

    def _textbook(self, has_persons: bool) -> tuple[np.ndarray | float, float]:
        """Without privacy: the model's own variance, or the one that is clustered by person."""
        last = self.answers[-1]
        rows = round(last.weight)
        freedom = max(rows - self.step.size, 1)
        if has_persons:
            correction = last.units / max(last.units - 1, 1) * (rows - 1) / freedom
            return self._measured_ratios()[0].clip(0) * correction, math.inf
        if "spread" in last.parts:
            return max(last.parts["spread"][0], 0) / freedom, freedom
        return 1.0, math.inf


def _terms(step: NewtonStep) -> np.ndarray:
    return np.array([step.level - step.centre @ step.slopes, *step.slopes])
