"""Each site adds a share of the noise. Its values are not private alone, so it only rounds them."""

import math

import numpy as np

from dp.gate import Spend
from dp.randomness import NORMAL_BOUND
from secure_agg.fixed_point import Grid
from veilfed.errors import VeilfedError
from veilfed.federation.attempt import Attempt
from veilfed.federation.noise.base import Noise
from veilfed.federation.weights import Weights
from veilfed.workloads.base import SiteWork, State, Turn

# Grid steps to one standard deviation of a share of noise: as many as this, and never below 8.
FINEST_STEPS, COARSEST_STEPS = 4096, 8
# Room in the sum for sites that hold this many times the records they declared.
UNDERSTATEMENT = 4


class SharedNoise(Noise):
    name = "shared"

    def grid(self, attempt: Attempt, state: State) -> Grid:
        """From the terms alone: a coordinator that could coarsen it would round the noise away."""
        sites = len(attempt.cohort)
        return Grid(self.step(attempt.share) * Grid(1.0, sites).levels, sites)

    def vector(
        self, work: SiteWork, spend: Spend, turn: Turn, attempt: Attempt, weights: Weights
    ) -> np.ndarray:
        quality, weight = weights.declare(spend, turn.site, work.signals(spend, turn))
        values = self.values(work, spend, turn, quality)
        vector = attempt.blank(weight, False, ())
        attempt.values_of(vector)[:] = self.grid(attempt, turn.state).encode_wrapping(values)
        return vector

    def values(self, work: SiteWork, spend: Spend, turn: Turn, quality: float) -> np.ndarray:
        return work.one_sum(spend, turn, quality)

    def divisor(self, attempt: Attempt) -> float:
        largest = max(self.terms.sizes[site] for site in attempt.cohort)
        return self.terms.any_site.train.sampling_rate * largest

    def step(self, share: float | None) -> float:
        """Fine enough that rounding shares is post-processing, with room for the whole sum."""
        cohort, noise = self.terms.quorum.cohort, self.terms.any_site.train_at(share).noise_std
        needed = self.largest_sum() + cohort * NORMAL_BOUND * noise
        step = max(noise / FINEST_STEPS, needed / (2**31 - 2 * cohort))
        if step > noise / COARSEST_STEPS:
            raise VeilfedError(
                "With this many records in a sum, a share of noise is too small beside it to be "
                "held in 32 bits. Lower training.batch_size or privacy.epsilon."
            )
        return step

    def largest_sum(self) -> float:
        terms, mechanism = self.terms, self.terms.any_site.train
        largest = sorted(terms.sizes.values())[-terms.quorum.cohort :]
        expected = UNDERSTATEMENT * mechanism.sampling_rate * sum(largest)
        return (expected + 10 * math.sqrt(expected) + 30) * mechanism.sensitivity
