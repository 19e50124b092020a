"""A site's records. Only this file reads them, and only for the gate or for a personal model."""

import itertools
import logging
from collections.abc import Callable

import numpy as np

from dp.gate import Spend
from dp.mechanism import BoundedSum, Mechanism
from dp.randomness import Randomness
from veilfed.agreement.terms import local_steps, sampling_rate
from veilfed.data.records import Records
from veilfed.federation.job import Job
from veilfed.workloads.pacing import MadeUp, Unpaced
from veilfed.workloads.training.strategies.learner import Learner
from veilfed.workloads.training.terms import private_steps

log = logging.getLogger(__name__)

Gradient = Callable[[np.ndarray], np.ndarray]


class Holding:
    """`coins` is secret, and the same for the whole run: it picks the validation units.

    `fresh` is secret too, and never repeats. It picks the rows of a person who has too many.
    """

    def __init__(
        self,
        job: Job,
        site: str,
        records: Records,
        learner: Learner,
        coins: Randomness,
        fresh: Randomness,
        pacer: Unpaced,
    ) -> None:
        self.learner, self._pacer, self._fresh = learner, pacer, fresh
        self._task, self._privacy, size = job.task, job.plan.privacy, job.sizes[site]
        self._most_rows = job.plan.most_rows
        share = self._privacy.validation_share if job.validates else 0.0
        self._rate = sampling_rate(job.plan, job.sizes, site)
        # Public, as they come from the declared size.
        self.expected_batch, self._expected_validation = self._rate * size, share * size
        self._steps = private_steps(job.plan, local_steps(job.plan, size))
        self._made_up = made_up = MadeUp(learner.example(), self._most_rows)
        seconds = 0.0
        if learner.has_features:
            seconds = pacer.allowance("features", learner.prepare, size, made_up)
            self._made_up = MadeUp(learner.prepare(learner.example()), self._most_rows)
        with pacer.working(seconds):
            if learner.has_features and self._most_rows:
                records = self._select(records, np.arange(records.units), coins.derive("rows"))
            self._records = learner.prepare(records)
            held_out = coins.uniform(self._records.units) < share
            self._train, self._validation = np.flatnonzero(~held_out), np.flatnonzero(held_out)

    def score_counts(self, spend: Spend, at: np.ndarray) -> np.ndarray:
        def scores(records: Records) -> np.ndarray:
            if not len(records):
                return np.zeros(0)
            with np.errstate(all="ignore"):
                return task.score(self.learner.outputs(at, records), records.targets)

        task = self._task
        seconds = self._pacer.allowance("scores", scores, self._expected_validation, self._made_up)
        with self._pacer.working(seconds):
            records = self._select(self._records, self._validation, self._fresh)
            return spend.score_counts(
                scores(records), task.groups(records.targets), records.owners, task.group_count
            )

    def noisy_gradient_sum(
        self, spend: Spend, at: np.ndarray, seed: int, weight: float = 1.0
    ) -> np.ndarray:
        """The weight, at most 1, scales the clipped sum and never the noise."""
        mechanism = spend.terms.train
        clip = mechanism.sensitivity if spend.terms.private else None
        summed = self._gradient_sum(at, clip, seed)
        weighted = summed if weight >= 1 else lambda drawn: weight * summed(drawn)
        with self._pacer.working(self._step_allowance(clip)):
            return spend.noisy_sum(len(self._train), weighted, at.size)

    def private_gradient(self, spend: Spend, seed: int) -> Gradient:
        seeds = itertools.count(seed)
        return lambda at: self._mean(self.noisy_gradient_sum(spend, at, next(seeds)))

    def private_mean_loss(self, spend: Spend, at: np.ndarray, cap: float) -> float:
        """Costs one step: each unit adds from 0 to the sensitivity."""
        scale = spend.terms.train.sensitivity / cap

        def capped_sum(records: Records) -> np.ndarray:
            losses = np.clip(np.nan_to_num(self.learner.losses(at, records), nan=cap), 0, cap)
            if records.owners is not None:
                losses = losses / np.bincount(records.owners)[records.owners]
            return np.array([scale * losses.sum(dtype=np.float64)])

        seconds = self._pacer.allowance("losses", capped_sum, self.expected_batch, self._made_up)
        with self._pacer.working(seconds):
            noised = spend.noisy_sum(len(self._train), lambda d: capped_sum(self._drawn(d)), 1)
        return float(noised[0]) / scale / self.expected_batch

    def raw_gradient(self, randomness: Randomness, seed: int, clip: float | None) -> Gradient:
        """With no noise. What follows from it must stay here, or be clipped and noised whole."""
        sampler, seeds = Mechanism("train", self._rate, 0.0, 0.0), itertools.count(seed)
        seconds = self._step_allowance(clip)

        def gradient(at: np.ndarray) -> np.ndarray:
            summed = self._gradient_sum(at, clip, next(seeds))
            with self._pacer.working(seconds):
                total = sampler.run(len(self._train), summed, at.size, randomness, randomness)
            return self._mean(total)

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

        with self._pacer.working((self._steps + 1) * self._step_allowance(None)):
            return spend.noisy_sum(min(1, len(self._train)), clipped, size)

    def _step_allowance(self, clip: float | None) -> float:
        def step(records: Records) -> np.ndarray:
            at = self.learner.start()
            noise = Randomness.seeded(0).normal(at.size)
            return noise + self.learner.gradient_sum(at, records, clip, 0)

        return self._pacer.allowance(("step", clip), step, self.expected_batch, self._made_up)

    def _gradient_sum(self, at: np.ndarray, clip: float | None, seed: int) -> BoundedSum:
        return lambda drawn: self.learner.gradient_sum(at, self._drawn(drawn), clip, seed)

    def _drawn(self, drawn: np.ndarray) -> Records:
        return self._select(self._records, self._train[drawn], self._fresh)

    def _select(self, records: Records, units: np.ndarray, randomness: Randomness) -> Records:
        if self._most_rows is None:
            return records.select_units(units)
        return records.select_units(units, self._most_rows, randomness.uniform(len(units)))

    def _mean(self, total: np.ndarray) -> np.ndarray:
        total /= self.expected_batch
        return total.astype(np.float32)
