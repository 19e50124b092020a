"""Training at one site: a strategy's work on private gradients, and the site's two signals."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from dp.gate import Spend
from dp.randomness import Randomness
from veilfed.agreement.terms import RunTerms
from veilfed.errors import VeilfedError
from veilfed.models.layout import Layout, TensorSlot
from veilfed.workloads.base import Contribution, Signals, SiteWork, State, Turn
from veilfed.workloads.calibration import Calibration, has_begun
from veilfed.workloads.memory import Arrays, Memory
from veilfed.workloads.training.compressors.base import Compressor
from veilfed.workloads.training.private_records import Gradient, PrivateRecords
from veilfed.workloads.training.scoring import Scoring
from veilfed.workloads.training.strategies.base import Strategy, check_size
from veilfed.workloads.training.terms import personal_clip
from veilfed.workloads.training.work import Work


class SiteTraining(SiteWork):
    def __init__(
        self,
        terms: RunTerms,
        records: PrivateRecords,
        strategy: Strategy,
        compressor: Compressor,
        scoring: Scoring,
        calibration: Calibration,
    ) -> None:
        self._terms, self._plan, self._records = terms, terms.plan, records
        self._strategy, self._compressor, self._scoring = strategy, compressor, scoring
        self._calibration, self.engine = calibration, strategy.learner.engine

    def contribution(self, spend: Spend, turn: Turn) -> tuple[Contribution, Signals]:
        records, strategy = self._records, self._strategy
        received = strategy.own_model(turn.state, turn.memory.strategy)
        if has_begun(turn.state):
            steps = spend.terms.steps
            total = sum(self._calibration_sum(spend, turn, received) for _ in range(steps))
            mean = np.divide(total, steps * records.expected_batch)
            sent = Contribution(mean, scalars=(0.0,) * strategy.scalars)
            return sent, self._signals(spend, turn, received, None)
        with self._turns_work(
            turn, records.private_gradient(spend, _seed(turn.randomness))
        ) as work:
            work = replace(
                work,
                mean_loss=partial(records.private_mean_loss, spend),
                gradient_noise=spend.mechanism.noise_std / records.expected_batch,
            )
            sent = strategy.contribute(work)
        check_size(strategy, sent)
        return sent, self._signals(spend, turn, received, sent.trained)

    def one_sum(self, spend: Spend, turn: Turn, weight: float) -> np.ndarray:
        if has_begun(turn.state):
            return self._calibration_sum(spend, turn, turn.state["model"], weight)
        seed = _seed(turn.randomness)
        return self._records.noisy_gradient_sum(spend, turn.state["model"], seed, weight)

    def whole_update(self, spend: Spend, turn: Turn) -> np.ndarray:
        records, strategy, stream = self._records, self._strategy, turn.randomness.derive("batches")
        steps = self._plan.aggregation.private_steps
        with self._turns_work(turn, records.raw_gradient(stream, _seed(stream), None)) as work:
            return records.noisy_update(
                spend,
                lambda: strategy.contribute(work).vector,
                strategy.size,
                steps or strategy.private_steps(self._plan, records.steps),
            )

    def signals(self, spend: Spend, turn: Turn) -> Signals:
        return self._signals(spend, turn, turn.state["model"], None)

    def pack(
        self, turn: Turn, values: np.ndarray, weight: float
    ) -> tuple[np.ndarray, Callable[[np.ndarray | None], None]]:
        """Whatever compression and rounding leave out is added to the next vector."""
        compressor, state = self._compressor, turn.state
        if has_begun(state):
            # In asynchronous rounds, an update can arrive after the model has stopped learning.
            size = self._calibration.size
            return super().pack(turn, values if len(values) == size else np.zeros(size), weight)
        owed = np.multiply(compressor.coarsen(values), weight, dtype=np.float64)
        # Kept in weighted units: a rounding error at a low weight must not grow with the weight.
        if (carried := turn.memory.site.pop("carried", None)) is not None:
            owed += carried
        packed = compressor.pack(owed, state)

        def carry_over(leftover: np.ndarray | None) -> None:
            if compressor.carries_over and not (compressor.lossless and leftover is None):
                sent = compressor.unpack(packed if leftover is None else packed - leftover, state)
                turn.memory.site["carried"] = (owed - sent).astype(np.float32)

        return packed, carry_over

    def before_release(self, turn: Turn) -> None:
        if self._strategy.personalises_each_round and not has_begun(turn.state):
            self.personal_model(turn.state, turn.memory, turn.round, turn.randomness.derive("own"))

    def personal_model(
        self, state: State, memory: Memory, round_number: int, randomness: Randomness
    ) -> np.ndarray | None:
        if self._strategy.personal is None:
            return None
        if self._strategy.personal == "private":
            return self._strategy.own_model(state, memory.strategy)
        clip = personal_clip(self._plan)
        gradient = self._records.raw_gradient(randomness, _seed(randomness), clip)
        return self._strategy.personalise(
            self._work(state, memory.personal, round_number, gradient)
        )

    def trial(self) -> str:
        return self._records.trial()

    def _calibration_sum(
        self, spend: Spend, turn: Turn, model: np.ndarray, weight: float = 1.0
    ) -> np.ndarray:
        rows = partial(self._calibration.rows, turn.state)
        return self._records.noisy_row_sum(spend, model, rows, self._calibration.size, weight)

    def _signals(
        self, spend: Spend, turn: Turn, received: np.ndarray, trained: np.ndarray | None
    ) -> Signals:
        """`trained` is given only where it is private on its own."""
        signals: Signals = {}
        if spend.may_validate:
            signals = self._scoring.signals(self._records, spend, turn, received, trained)
        if trained is not None and "cosine" in self._terms.leaves:
            learner = self._strategy.learner
            first = first_layer(learner.layout)
            layers = (m[first.start : first.stop] for m in (learner.start(), received, trained))
            signals |= self._scoring.weighting.similarity(*layers)
        return signals

    @contextmanager
    def _turns_work(self, turn: Turn, gradient: Gradient) -> Iterator[Work]:
        """On a copy of the strategy's memory, which may have to wait for the vector to count."""
        kept = {name: array.copy() for name, array in turn.memory.strategy.items()}
        work = self._work(turn.state, kept, turn.round, gradient)
        paced = max(1, math.ceil(turn.pace * work.steps))
        yield replace(work, steps=paced) if self._strategy.allows_partial_work else work
        if self._strategy.memory_follows_sum:
            turn.memory.propose(kept, (turn.round, turn.attempt))
        else:
            turn.memory.strategy = kept

    def _work(self, state: State, memory: Arrays, round_number: int, gradient: Gradient) -> Work:
        training, steps = self._plan.training, self._records.steps
        rate = training.learning_rate_at(round_number, self._plan.rounds)
        return Work(state, memory, steps, rate, training, gradient, _no_loss, 0.0)


def first_layer(layout: Layout) -> TensorSlot:
    """The first matrix or kernel. A bias or a class token has too few values for a steady angle."""
    matrices = (slot for slot in layout if sum(side > 1 for side in slot.shape) >= 2)
    return next(matrices, max(layout, key=lambda slot: slot.stop - slot.start))


def _seed(randomness: Randomness) -> int:
    """For the model's own draws, such as dropout."""
    return int.from_bytes(randomness.derive("model").bytes(32))


def _no_loss(at: np.ndarray, cap: float) -> float:
    raise VeilfedError("mean_loss is not available for personal models or a whole site's update.")
