"""A site's private computation in one attempt: from the state to its vector, inside the gate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dp.gate import Spend
from dp.randomness import Randomness
from feddaaw.standing import Standing
from secure_agg.errors import NotFinite
from secure_agg.fixed_point import Grid
from veilfed.agreement.terms import local_steps
from veilfed.errors import VeilfedError
from veilfed.federation.job import Attempt, Job
from veilfed.federation.vectors import WEIGHT_UNITS, VectorFormat
from veilfed.federation.weights import Weights
from veilfed.workloads.memory import Memory
from veilfed.workloads.training import signals
from veilfed.workloads.training.optimizers import Arrays
from veilfed.workloads.training.private_records import Holding
from veilfed.workloads.training.state import State
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Contribution, Work

# Clips nothing, but as with any clip, a record on which the model raises is left out. A crash
# would tell the others of that record.
NO_CLIP = 1e12


@dataclass(frozen=True)
class Turn:
    """What a site knows when its turn to train comes."""

    attempt: Attempt
    state: State
    vectors: VectorFormat
    grid: Grid
    weights: Weights
    standing: Standing
    memory: Memory
    randomness: Randomness
    pace: float  # the share of its steps that a slow site takes


class Computation:
    def __init__(self, job: Job, site: str, holding: Holding, strategy: Strategy) -> None:
        self._job, self._site, self._holding, self._strategy = job, site, holding, strategy
        self._plan = job.plan
        self._steps = local_steps(job.plan, job.sizes[site])

    def run(self, spend: Spend, turn: Turn) -> np.ndarray:
        """The site's vector, encoded but not yet masked. Its signals go on the spend."""
        spend.declare(binding=turn.attempt.binding.hex(), left=[])
        if engine := self._holding.learner.engine:
            spend.declare(engine=engine)
        if self._plan.shares_noise:
            return self._with_shared_noise(spend, turn)
        try:
            with np.errstate(all="ignore"):
                return self._with_local_noise(spend, turn)
        except NotFinite:
            raise VeilfedError(
                f"Training diverged in round {turn.attempt.round}. Lower the learning rate."
            ) from None

    def personal_model(
        self, state: State, memory: Memory, round_number: int, randomness: Randomness
    ) -> np.ndarray:
        if self._strategy.personal == "private":
            return self._strategy.own_model(state, memory.strategy)
        privacy = self._plan.privacy
        # Clipping keeps the steps at the size for which the plan's learning rate was chosen.
        clip = NO_CLIP if self._plan.unit == "site" else privacy.clip
        work = self._raw_work(
            state, memory.personal, round_number, randomness, clip if privacy.enabled else None
        )
        return self._strategy.personalise(work)

    def _with_local_noise(self, spend: Spend, turn: Turn) -> np.ndarray:
        strategy, memory = self._strategy, turn.memory
        received = strategy.own_model(turn.state, memory.strategy)
        kept = {name: array.copy() for name, array in memory.strategy.items()}
        if self._plan.unit == "site":
            contribution = Contribution(self._whole_update(spend, turn, kept).astype(np.float32))
        else:
            contribution = strategy.contribute(self._private_work(spend, turn, kept))
        if contribution.vector.shape != (strategy.size,):
            raise VeilfedError(
                f"The strategy's vector has shape {contribution.vector.shape}, but its `shapes` "
                f"add up to {strategy.size} values."
            )
        _, weight = self._signal(spend, turn, received, contribution.trained)
        vector = self._encode(turn, contribution, weight)
        if strategy.memory_follows_sum:
            memory.propose(kept, (turn.attempt.round, turn.attempt.number))
        else:
            memory.strategy = kept
        return vector

    def _with_shared_noise(self, spend: Spend, turn: Turn) -> np.ndarray:
        """The values are not private alone, so nothing but rounding is done with them here."""
        model = turn.state["model"]
        quality, weight = self._signal(spend, turn, model, None)
        if self._plan.unit == "site":
            values = self._whole_update(spend, turn, turn.memory.strategy)
        else:
            values = self._holding.noisy_gradient_sum(spend, model, _seed(turn.randomness), quality)
        vector = turn.vectors.blank(weight, False, ())
        turn.vectors.values_of(vector)[:] = turn.grid.encode_wrapping(values)
        return vector

    def _signal(
        self, spend: Spend, turn: Turn, received: np.ndarray, trained: np.ndarray | None
    ) -> tuple[float, int]:
        measured = signals.measure(
            spend, self._job, self._holding, turn.standing, received, trained
        )
        quality = turn.weights.quality(self._site, measured)
        weight = turn.weights.units(self._site, quality)
        protected = {"none": "unmasked", "masks": "masked", "masks+he": "masked, encrypted"}
        left = [f"{protected[self._plan.aggregation.protection]} vector"]
        left += [name for name in ("accuracy", "cosine") if name in measured]
        spend.declare(signals=measured, quality=quality, weight=weight / WEIGHT_UNITS, left=left)
        if quality < 1 and (reason := turn.weights.lowered_by(self._site, measured)):
            spend.declare(lowered_by=reason)
        return quality, weight

    def _encode(self, turn: Turn, contribution: Contribution, weight: int) -> np.ndarray:
        """Weigh, compress and round. Whatever that leaves out is added to the next vector."""
        compressor, scale = self._job.compressor, weight / WEIGHT_UNITS
        owed = np.multiply(compressor.coarsen(contribution.vector), scale, dtype=np.float64)
        # Kept in weighted units: a rounding error at a low weight must not grow with the weight.
        if (carried := turn.memory.site.pop("carried", None)) is not None:
            owed += carried
        packed = compressor.pack(owed, turn.state)
        vector = turn.vectors.blank(weight, turn.grid.overflows(packed), contribution.scalars)
        _, leftover = turn.grid.encode(packed, turn.vectors.values_of(vector))
        if compressor.carries_over and not (compressor.lossless and leftover is None):
            sent = compressor.unpack(packed if leftover is None else packed - leftover, turn.state)
            turn.memory.site["carried"] = (owed - sent).astype(np.float32)
        return vector

    def _whole_update(self, spend: Spend, turn: Turn, memory: Arrays) -> np.ndarray:
        stream = turn.randomness.derive("batches")
        work = self._raw_work(turn.state, memory, turn.attempt.round, stream, None)
        work = replace(work, steps=self._paced_steps(turn))
        return self._holding.noisy_update(
            spend, lambda: self._strategy.contribute(work).vector, self._strategy.size
        )

    def _private_work(self, spend: Spend, turn: Turn, memory: Arrays) -> Work:
        return Work(
            turn.state,
            memory,
            self._paced_steps(turn),
            self._plan.training.learning_rate_at(turn.attempt.round, self._plan.rounds),
            self._plan.training,
            self._holding.private_gradient(spend, _seed(turn.randomness)),
            lambda at, cap: self._holding.private_mean_loss(spend, at, cap),
            spend.terms.train.noise_std / self._holding.expected_batch,
        )

    def _raw_work(
        self,
        state: State,
        memory: Arrays,
        round_number: int,
        randomness: Randomness,
        clip: float | None,
    ) -> Work:
        training = self._plan.training
        return Work(
            state,
            memory,
            self._steps,
            training.learning_rate_at(round_number, self._plan.rounds),
            training,
            self._holding.raw_gradient(randomness, _seed(randomness), clip),
            _no_loss,
            0.0,
        )

    def _paced_steps(self, turn: Turn) -> int:
        partial = self._strategy.allows_partial_work
        return max(1, math.ceil(turn.pace * self._steps)) if partial else self._steps


def _seed(randomness: Randomness) -> int:
    """For the model's own draws, such as dropout."""
    return int.from_bytes(randomness.derive("model").bytes(32))


def _no_loss(at: np.ndarray, cap: float) -> float:
    raise VeilfedError('mean_loss is not available for personal models or with unit = "site".')
