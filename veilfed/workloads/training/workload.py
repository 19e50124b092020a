"""Training as every party sees it: the model, the state between rounds, and applying a mean."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from dp.randomness import Randomness
from secure_agg.fixed_point import MAX_BOUND, MIN_BOUND
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.data.loading import load_inputs
from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models.feature_cache import FeatureCache
from veilfed.models.forward import row_count
from veilfed.models.learner import TorchLearner
from veilfed.workloads.base import (
    SERVER,
    Outcome,
    RoundSum,
    Shape,
    SiteWork,
    State,
    Workload,
)
from veilfed.workloads.calibration import Calibration, has_begun, line_in
from veilfed.workloads.pacing import Unpaced
from veilfed.workloads.site_records import SiteRecords
from veilfed.workloads.training.compressors.base import Compressor
from veilfed.workloads.training.compressors.low_rank import LowRank
from veilfed.workloads.training.compressors.sign import SignVote
from veilfed.workloads.training.compressors.sparse import RandomK, TopK
from veilfed.workloads.training.private_records import PrivateRecords
from veilfed.workloads.training.rehearsal import rehearse
from veilfed.workloads.training.scoring import Scoring
from veilfed.workloads.training.site_work import SiteTraining
from veilfed.workloads.training.state import AVERAGE, BOUND, StateFormat, is_finite
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.terms import local_work, strategy_class, weighs_by_size
from veilfed.workloads.training.work import Average
from veilfed.workloads.weighting import WEIGHTINGS

COMPRESSORS: dict[str, type[Compressor]] = {
    "none": Compressor,
    "sign": SignVote,
    "random-k": RandomK,
    "top-k": TopK,
    "low-rank": LowRank,
}
NO_LAST_LAYER = (
    "The model does not end in a trained layer with a bias, so its calibration goes in the header "
    "of its file. `predict` and `load_model` apply it, and loading the weights yourself does not."
)


class Training(Workload):
    """Making one checks that the plan can run. `deployed` is the site that will train with it."""

    def __init__(
        self, terms: RunTerms, agreement: Agreement, model: Any, loss: Any, deployed: str | None
    ) -> None:
        super().__init__(terms)
        plan, seed, self._simulated = self.plan, agreement.public_seed, agreement.simulated
        if model is not None and plan.model.name != "module":
            raise VeilfedError(
                'To pass a model from Python, the plan must say name = "module" under [model], so '
                "that sites know that their approval does not cover its code."
            )
        rows = self._rows_a_round(deployed) if deployed and terms.private else None
        self._own_learners = {
            site: TorchLearner(plan.for_site(site), seed, rows_a_round=rows)
            for site in plan.site_models
            if agreement.simulated or site == deployed
        }
        learner = TorchLearner(plan, seed, model, loss, None if self._own_learners else rows)
        self.notes = self._own_learners.get(deployed or "", learner).notes
        self.learner = cast(TorchLearner, _PerThread(learner)) if agreement.simulated else learner
        self.task, self._strategy_class = task_for(plan.task), strategy_class(plan)
        self.strategy = strategy = self._strategy_for(self.learner)
        self.weighting = WEIGHTINGS[terms.demand.weighting](self.task, plan.rounds)
        self.scoring = Scoring(terms, self.task, self.weighting)
        self.weighs_by_size = weighs_by_size(plan, self.weighting.uses_size)
        public = Randomness.seeded(seed).derive("compressor")
        compressor = COMPRESSORS[plan.aggregation.compression]
        self.compressor = compressor(plan.aggregation, strategy.shapes, public)
        self.scalars, self.allows_partial_work = strategy.scalars, strategy.allows_partial_work
        self.calibration = Calibration(terms, {strategy.size, self.compressor.size})
        self.shape_varies = self.calibration.rounds > 0
        self.ring, self.most_values = self.compressor.ring, self.compressor.size
        if self.shape_varies:  # its values are never compressed
            widening = Workload.ring.itemsize // self.ring.itemsize
            self.most_values = max(self.most_values, widening * self.calibration.size)
        first = self.first_state()
        if line_in(first) and not learner.last_layer:
            self.notes = [*self.notes, NO_LAST_LAYER]
        self._whole, self._part = StateFormat(first), StateFormat(self.for_sites(first))
        self.most_bytes, self.sketch = self._whole.bytes, learner.sketch()
        if plan.aggregation.own_strategy:
            _, steps = local_work(plan, terms.sizes, min(terms.sizes.values()))
            rehearse(self._strategy_for(learner), first, steps)

    def at_site(
        self, site: str, records: Records, coins: Randomness, fresh: Randomness, pacer: Unpaced
    ) -> SiteWork:
        learner = self._own_learners.get(site, self.learner)
        strategy = self.strategy if learner is self.learner else self._strategy_for(learner)
        prepare = learner.prepare if learner.has_features else None
        cache = self._cache_of(learner, site)
        held = SiteRecords(
            self.terms, site, records, learner.example(), prepare, coins, fresh, pacer, cache
        )
        private = PrivateRecords(self.terms, held, learner)
        return SiteTraining(
            self.terms, private, strategy, self.compressor, self.scoring, self.calibration
        )

    def first_state(self) -> State:
        model = self.learner.start()
        state = {"model": model, BOUND: np.array([self._first_bound()])}
        if self.plan.training.averaging:
            state[AVERAGE] = model
        return (
            state
            | self.strategy.start(model)
            | self.compressor.start()
            | self.calibration.start(self.plan.task.class_weights)
        )

    def shape(self, state: State) -> Shape:
        return Shape(self.calibration.size if has_begun(state) else self.compressor.size)

    def ring_for(self, size: int) -> np.dtype:
        calibrates = self.shape_varies and size == self.calibration.size
        return Workload.ring if calibrates else self.ring

    def bound(self, state: State) -> float:
        return self.calibration.mean_bound() if has_begun(state) else float(state[BOUND][0])

    def apply(self, state: State, summed: RoundSum) -> State:
        if has_begun(state):
            mean = summed.values / summed.divisor / self.terms.demand.sensitivity
            return self.calibration.apply(state, mean, summed)
        state = self._trained(state, summed)
        return self.calibration.begun(state, summed.round, self.final(state)["model"])

    def _trained(self, state: State, summed: RoundSum) -> State:
        plan, sizes, state = self.plan, self.terms.sizes, dict(state)
        mean = (summed.values / summed.divisor).astype(np.float32)
        size = sum(sizes[site] for site in summed.sites)
        average = Average(
            self.compressor.unpack(mean, state),
            summed.scalars,
            summed.round,
            plan.training.learning_rate_at(summed.round, plan.rounds),
            len(summed.sites),
            size,
            size / sum(sizes.values()),
        )
        with np.errstate(all="ignore"):
            self.strategy.apply(state, average)
        if not is_finite(state):
            raise VeilfedError(
                f"Training diverged in round {summed.round}. Lower the learning rate."
            )
        self.compressor.advance(mean, state, summed.round)
        if AVERAGE in state:
            gain = max(1 - plan.training.averaging, 1 / summed.round)
            state[AVERAGE] = state[AVERAGE] + gain * (state["model"] - state[AVERAGE])
        if self.compressor.bound is None and summed.next_bound is not None:
            state[BOUND] = np.array([summed.next_bound])
        return state

    def for_sites(self, state: State) -> State:
        return {key: array for key, array in state.items() if not key.startswith(SERVER)}

    def final(self, state: State) -> State:
        """With the running average as the model, where the plan keeps one."""
        return self.for_sites(state) | {"model": state.get(AVERAGE, state["model"])}

    def pack(self, state: State) -> bytes:
        return (self._part if len(state) == len(self.for_sites(state)) else self._whole).pack(state)

    def unpack(self, payload: bytes, whole: bool) -> State:
        return (self._whole if whole else self._part).unpack(payload)

    def result(self, state: State) -> State:
        return self.learner.trained_tensors(state["model"], line_in(state))

    def save(
        self, outcome: Outcome, folder: RunFolder, site: str = "", secrets: Path | None = None
    ) -> None:
        line = line_in(outcome.state)
        self.learner.save(outcome.state["model"], folder.model, line=line)
        if outcome.personal is not None:
            private = self.strategy.personal == "private" and self.terms.private
            label = (
                "within the run's guarantee" if private else "NOT FOR SHARING: trained without DP"
            )
            place = folder if private or secrets is None else RunFolder(secrets)
            learner = self._own_learners.get(site, self.learner)
            learner.save(outcome.personal, place.personal_model(private), {"privacy": label}, line)

    def predictor(self, records: Records, site: str = "") -> Callable[[State], np.ndarray]:
        learner = self._own_learners.get(site, self.learner)
        prepared = learner.prepare(records, learner.cache() if self._simulated else None)

        def outputs(state: State) -> np.ndarray:
            raw, line = learner.outputs(state["model"], prepared), line_in(state)
            return line.applied(raw) if line else raw

        return outputs

    def own_metric(self, records: Records, site: str = "") -> Callable[[State], dict[str, float]]:
        learner = self._own_learners.get(site, self.learner)
        if not (name := self.plan.for_site(site).model.metric_name):
            return super().own_metric(records, site)
        prepared = learner.prepare(records, learner.cache() if self._simulated else None)
        return lambda state: {
            name: float(learner.own_metric(state["model"], prepared, line_in(state)).mean())
        }

    @contextmanager
    def side_by_side(self) -> Iterator[int]:
        """Small batches use cores better side by side than in turn. Each site then sums in one
        order, so the model's bits do not depend on the number of cores."""
        cores, cohort = torch.get_num_threads(), self.terms.quorum.cohort
        # Dropout draws from torch's one generator, so such a model trains at one site at a time.
        if cohort == 1 or self.learner.is_random:
            yield 1
            return
        torch.set_num_threads(1)
        try:
            yield 1 if self.learner.is_light else min(cores, cohort)
        finally:
            torch.set_num_threads(cores)

    def _cache_of(self, learner: TorchLearner, site: str) -> FeatureCache | None:
        if self._simulated:
            return learner.cache()
        # Another task, filter or size takes other records, whose features would be missing.
        scope = self.plan.model_dump_json(include={"task", "filter"}) + str(self.terms.sizes[site])
        return learner.cache(self.features_folder, scope) if self.features_folder else None

    def _strategy_for(self, learner: TorchLearner) -> Strategy:
        return self._strategy_class(self.plan, learner, self._public_records)

    def _rows_a_round(self, site: str) -> float:
        size = self.terms.sizes[site]
        rate, steps = self.terms.demand.sums(size)
        return steps * rate * size * (self.plan.most_rows or 1)

    @cached_property
    def _public_records(self) -> Records | None:
        plan = self.plan
        if plan.aggregation.public_data is None:
            return None
        inputs = load_inputs(plan.folder / plan.aggregation.public_data, plan.task, plan.folder)
        if not row_count(inputs):
            raise VeilfedError(f"{plan.aggregation.public_data} holds no records.")
        return Records(inputs, np.zeros(row_count(inputs), np.int64))

    def _first_bound(self) -> float:
        """Later bounds follow from the sums."""
        _, steps = local_work(self.plan, self.terms.sizes, max(self.terms.sizes.values()))
        reach = self.strategy.reach(steps)
        if self.compressor.ring.itemsize < 4:
            # Few levels must go to typical values. What exceeds them is carried over.
            bound = 8 * reach / math.sqrt(self.strategy.size)
        else:
            bound = reach * (32 if self.terms.private else 512)
        return min(max(self.compressor.bound or bound, MIN_BOUND), MAX_BOUND)


class _PerThread:
    """Stands for one learner, and gives each thread a copy of its own."""

    def __init__(self, learner: TorchLearner) -> None:
        self._learner, self._lock = learner, threading.Lock()
        self._local = threading.local()
        self._local.learner = learner

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._local, "learner"):
            with self._lock:
                self._local.learner = self._learner.copy()
        return getattr(self._local.learner, name)
