"""All that training computes from a site's records: for the gate, or for a personal model."""

import itertools
import logging
from collections.abc import Callable

import numpy as np

from dp.gate import Spend
from dp.mechanism import BoundedSum, Mechanism
from dp.queries import RowVectors, bounded_sum, row_masses
from dp.randomness import Randomness
from veilfed.agreement.terms import RunTerms
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.models.learner import TorchLearner
from veilfed.workloads.site_records import SiteRecords
from veilfed.workloads.training.terms import local_work

log = logging.getLogger(__name__)

Gradient = Callable[[np.ndarray], np.ndarray]
# From a model's outputs and the targets, what each row adds. It treats each row by itself.
ScoreQuery = Callable[[np.ndarray, np.ndarray], RowVectors]
RowQuery = Callable[[np.ndarray, np.ndarray], np.ndarray]


class PrivateRecords:
    def __init__(self, terms: RunTerms, held: SiteRecords, learner: TorchLearner) -> None:
        self._held, self._learner, self._plan = held, learner, terms.plan
        # Public, as they come from the declared size.
        self._rate, self.steps = local_work(terms.plan, terms.sizes, held.declared)
        self.expected_batch = self._rate * held.declared
        self._expected_scored = (terms.demand.validation_share or 1) * held.declared

    def score_sum(self, spend: Spend, at: np.ndarray, query: ScoreQuery, size: int) -> np.ndarray:
        def vectors(records: Records) -> RowVectors:
            if not len(records):
                return RowVectors(np.zeros((0, size)))
            with np.errstate(all="ignore"):
                return query(self._learner.outputs(at, records), records.targets)

        with self._held.timed(("scores", size), vectors, self._expected_scored):
            records = self._held.select(self._held.scored)
            return spend.score_sum(vectors(records), row_masses(records.owners, len(records)), size)

    def noisy_gradient_sum(
        self, spend: Spend, at: np.ndarray, seed: int, weight: float = 1.0
    ) -> np.ndarray:
        clip = spend.mechanism.sensitivity if spend.terms.private else None
        summed = self._gradient_sum(at, clip, seed)
        weighted = summed if weight >= 1 else lambda drawn: float(weight) * summed(drawn)
        with self._held.pacer.working(self._step_allowance(clip)):
            return spend.noisy_sum(len(self._held.train), weighted, at.size, in_place=True)

    def noisy_row_sum(
        self, spend: Spend, at: np.ndarray, rows: RowQuery, size: int, weight: float
    ) -> np.ndarray:
        """Costs one step. A row is clipped to 1, and then counts as much as a clipped gradient."""
        scale = min(weight, 1) * spend.mechanism.sensitivity

        def summed(records: Records) -> np.ndarray:
            with np.errstate(all="ignore"):
                vectors = RowVectors(rows(self._learner.outputs(at, records), records.targets))
            return scale * bounded_sum([vectors], row_masses(records.owners, len(records)), size, 1)

        with self._held.timed("calibration", summed, self.expected_batch):
            return spend.noisy_sum(len(self._held.train), lambda d: summed(self._drawn(d)), size)

    def private_gradient(self, spend: Spend, seed: int) -> Gradient:
        seeds = itertools.count(seed)
        return lambda at: self._mean(self.noisy_gradient_sum(spend, at, next(seeds)))

    def private_mean_loss(self, spend: Spend, at: np.ndarray, cap: float) -> float:
        """Costs one step: each unit adds from 0 to the sensitivity."""
        scale = spend.mechanism.sensitivity / cap

        def capped_sum(records: Records) -> np.ndarray:
            losses = np.clip(np.nan_to_num(self._learner.losses(at, records), nan=cap), 0, cap)
            if records.owners is not None:
                losses = losses / np.bincount(records.owners)[records.owners]
            return np.array([scale * losses.sum(dtype=np.float64)])

        with self._held.timed("losses", capped_sum, self.expected_batch):
            noised = spend.noisy_sum(len(self._held.train), lambda d: capped_sum(self._drawn(d)), 1)
        return float(noised[0]) / scale / self.expected_batch

    def raw_gradient(self, randomness: Randomness, seed: int, clip: float | None) -> Gradient:
        """With no noise. What follows from it must stay here, or be clipped and noised whole."""
        sampler, seeds = Mechanism("train", self._rate, 0.0, 0.0), itertools.count(seed)
        seconds = self._step_allowance(clip)

        def gradient(at: np.ndarray) -> np.ndarray:
            summed = self._gradient_sum(at, clip, next(seeds))
            with self._held.pacer.working(seconds):
                total = sampler.run(
                    len(self._held.train), summed, at.size, randomness, randomness, in_place=True
                )
            return self._mean(total)

        return gradient

    def noisy_update(
        self, spend: Spend, update: Callable[[], np.ndarray], size: int, steps: int
    ) -> np.ndarray:
        """For a site that is its own unit of privacy. If training fails, its update is zero."""
        clip = self._plan.privacy.clip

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

        with self._held.pacer.working((steps + 1) * self._step_allowance(None)):
            return spend.noisy_sum(min(1, len(self._held.train)), clipped, size)

    def trial(self) -> str:
        learner, sample = self._learner, self._held.select(self._held.train)
        learner.gradient_sum(learner.start(), sample, self._plan.privacy.clip, 0)
        if sample.units and learner.left_out == sample.units:
            raise VeilfedError(
                f"The model failed on all {sample.units} records or people that were tried, so "
                "this site would add only noise. Check the data against the plan and the model."
            )
        return f"Model: a trial step over {learner.start().size:,} parameters ran"

    def _step_allowance(self, clip: float | None) -> float:
        def step(records: Records) -> np.ndarray:
            at = self._learner.start()
            noise = Randomness.seeded(0).normal(at.size)
            return noise + self._learner.gradient_sum(at, records, clip, 0)

        return self._held.allowance(("step", clip), step, self.expected_batch)

    def _gradient_sum(self, at: np.ndarray, clip: float | None, seed: int) -> BoundedSum:
        return lambda drawn: self._learner.gradient_sum(at, self._drawn(drawn), clip, seed)

    def _drawn(self, drawn: np.ndarray) -> Records:
        return self._held.select(self._held.train[drawn])

    def _mean(self, total: np.ndarray) -> np.ndarray:
        total /= self.expected_batch
        return total.astype(np.float32, copy=False)
