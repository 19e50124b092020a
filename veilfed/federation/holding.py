"""A site's records. Only this file reads them, and only for the gate or for a personal model."""

import itertools
import logging
from collections.abc import Callable

import numpy as np

from dp.gate import Spend
from dp.mechanism import BoundedSum, Mechanism
from dp.randomness import Randomness
from veilfed.data.records import Records
from veilfed.federation.job import Job
from veilfed.federation.terms import sampling_rate
from veilfed.strategies.learner import Learner

log = logging.getLogger(__name__)

Gradient = Callable[[np.ndarray], np.ndarray]


class Holding:
    """`coins` is secret, and the same for the whole run: it picks the validation units."""

    def __init__(
        self, job: Job, site: str, records: Records, learner: Learner, coins: Randomness
    ) -> None:
        self.learner = learner
        self._task, self._privacy = job.task, job.plan.privacy
        self._records = learner.prepare(records)
        share = self._privacy.validation_share if job.validates else 0.0
        held_out = coins.uniform(records.units) < share
        self._train, self._validation = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        self._rate = sampling_rate(job.plan, job.sizes, site)
        # Public, as it comes from the declared size.
        self.expected_batch = self._rate * job.sizes[site]

    def score_counts(self, spend: Spend, at: np.ndarray) -> np.ndarray:
        records, task = self._records.select_units(self._validation), self._task
        scores = np.zeros(0)
        if len(records):
            with np.errstate(all="ignore"):
                scores = task.score(self.learner.outputs(at, records), records.targets)
        return spend.score_counts(
            scores, task.groups(records.targets), records.owners, task.group_count
        )

    def noisy_gradient_sum(
        self, spend: Spend, at: np.ndarray, seed: int, weight: float = 1.0
    ) -> np.ndarray:
        """The weight, at most 1, scales the clipped sum and never the noise."""
        mechanism = spend.terms.train
        clip = mechanism.sensitivity if spend.terms.private else None
        summed = self._gradient_sum(at, clip, seed)
        weighted = summed if weight >= 1 else lambda drawn: weight * summed(drawn)
        return spend.noisy_sum(len(self._train), weighted, at.size)

    def private_gradient(self, spend: Spend, seed: int) -> Gradient:
        seeds = itertools.count(seed)
        return lambda at: self._mean(self.noisy_gradient_sum(spend, at, next(seeds)))

    def private_mean_loss(self, spend: Spend, at: np.ndarray, cap: float) -> float:
        """Costs one step: each unit adds from 0 to the sensitivity."""
        scale = spend.terms.train.sensitivity / cap

        def capped_sum(drawn: np.ndarray) -> np.ndarray:
            records = self._drawn(drawn)
            losses = np.clip(np.nan_to_num(self.learner.losses(at, records), nan=cap), 0, cap)
            if records.owners is not None:
                losses = losses / np.bincount(records.owners)[records.owners]
            return np.array([scale * losses.sum(dtype=np.float64)])

        noised = spend.noisy_sum(len(self._train), capped_sum, 1)
        return float(noised[0]) / scale / self.expected_batch

    def raw_gradient(self, randomness: Randomness, seed: int, clip: float | None) -> Gradient:
        """With no noise. What follows from it must stay here, or be clipped and noised whole."""
        sampler, seeds = Mechanism("train", self._rate, 0.0, 0.0), itertools.count(seed)

        def gradient(at: np.ndarray) -> np.ndarray:
            summed = self._gradient_sum(at, clip, next(seeds))
            return self._mean(
                sampler.run(len(self._train), summed, at.size, randomness, randomness)
            )

        return gradient

    def noisy_update(self, spend: Spend, update: Callable[[], np.ndarray], size: int) -> np.ndarray:
        """For a site that is its own unit of privacy. If training fails, its update is zero."""
        clip = self._privacy.clip

        def clipped(_: np.ndarray) -> np.ndarray:
            try:
                with np.errstate(all="ignore"):
                    vector = update().astype(np.float64)
                    length = float(np.linalg.norm(vector))
            except Exception as error:
                if not spend.terms.private:
                    raise
                # To stop here would tell the others something about the records.
                log.warning("Training failed, so this site sends noise alone: %r", error)
                return np.zeros(size)
            if not np.isfinite(length):
                return np.zeros(size)
            return vector * (clip / max(length, clip)) if spend.terms.private else vector

        return spend.noisy_sum(min(1, len(self._train)), clipped, size)

    def _gradient_sum(self, at: np.ndarray, clip: float | None, seed: int) -> BoundedSum:
        return lambda drawn: self.learner.gradient_sum(at, self._drawn(drawn), clip, seed)

    def _drawn(self, drawn: np.ndarray) -> Records:
        return self._records.select_units(self._train[drawn])

    def _mean(self, total: np.ndarray) -> np.ndarray:
        total /= self.expected_batch
        return total.astype(np.float32)
