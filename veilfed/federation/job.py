"""All that every party works out for itself from the agreement."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from dp.ledger import Verify
from dp.randomness import Randomness
from secure_agg import he
from secure_agg.fixed_point import MAX_BOUND, MIN_BOUND
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.terms import local_steps, release_cap, validates
from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.plan.quorum import quorum_for
from veilfed.workloads.training.rehearsal import rehearse
from veilfed.workloads.training.state import AVERAGE, BOUND, State, StateFormat, for_sites
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.strategies.learner import Learner
from veilfed.workloads.training.terms import COMPRESSORS, strategy_class, weighting_class

# Room for the weight and other counts after a vector, and for a snapshot's framing.
PAYLOAD_MARGIN = 4096
# Longer signed messages are checked afresh, so that a peer cannot fill our memory with them.
REMEMBERED_BYTES = 4096


@dataclass(frozen=True)
class Attempt:
    """One try at one round, as announced."""

    round: int
    number: int
    cohort: tuple[str, ...]
    binding: bytes


class Job:
    """`learner` is the global model's. Making a job checks that the plan can run."""

    def __init__(self, agreement: Agreement, learner: Learner) -> None:
        self.agreement = agreement
        self.learner = learner
        self.plan = plan = agreement.plan
        self.sizes = agreement.roster.sizes
        self.quorum = quorum_for(plan, self.sizes)
        self.cap = release_cap(plan, self.sizes)
        self.validates = validates(plan)
        self.task = task_for(plan.task)
        self._strategy_class = strategy_class(plan)
        self.strategy = self.strategy_for(learner)
        self.weighting = weighting_class(plan)(self.task.chance, plan.rounds)
        self.compressor = COMPRESSORS[plan.aggregation.compression](
            plan.aggregation,
            self.strategy.shapes,
            Randomness.seeded(agreement.public_seed).derive("compressor"),
        )
        self.masked = plan.aggregation.protection != "none"
        self.encrypted = plan.aggregation.protection == "masks+he"
        self.key_holder = plan.aggregation.key_holder or next(iter(self.sizes))
        if self.encrypted:
            he.require_tenseal()
        self._verify_once = lru_cache(maxsize=512)(agreement.roster.verify)
        first = self.first_state()
        self.whole_state = StateFormat(first)
        self.site_state = StateFormat(for_sites(first))
        self.sketch = learner.sketch()
        if plan.aggregation.own_strategy:
            rehearse(self.strategy_for(learner), first, local_steps(plan, min(self.sizes.values())))

    def strategy_for(self, learner: Learner) -> Strategy:
        return self._strategy_class(self.plan, learner, self._public_records)

    def first_state(self) -> State:
        model = self.learner.start()
        state = {"model": model, BOUND: np.array([self._first_bound()])}
        if self.plan.training.averaging:
            state[AVERAGE] = model
        return state | self.strategy.start(model) | self.compressor.start()

    def attempt(
        self, round_number: int, number: int, cohort: Sequence[str], model: bytes | memoryview
    ) -> Attempt:
        """Parties that differ in anything here get different bindings, and refuse each other."""
        parts = [self.agreement.digest, round_number, number, list(cohort)]
        text = json.dumps([*parts, hashlib.sha256(model).hexdigest()])
        return Attempt(round_number, number, tuple(cohort), hashlib.sha256(text.encode()).digest())

    def verify(self, site: str, message: bytes, signature: bytes) -> bool:
        """The same ledger line comes with each request, and simulated parties share a job."""
        if len(site) + len(message) + len(signature) > REMEMBERED_BYTES:
            return self.agreement.roster.verify(site, message, signature)
        return self._verify_once(site, message, signature)

    def verifier(self, site: str) -> Verify:
        return partial(self.verify, site)

    @property
    def payload_limit(self) -> int:
        """No honest packet in this run has a longer payload."""
        values = self.compressor.size + PAYLOAD_MARGIN
        vector = 2 * he.encrypted_bytes(values) if self.encrypted else 4 * values
        return max(vector, self.whole_state.bytes) + PAYLOAD_MARGIN

    @cached_property
    def _public_records(self) -> Records | None:
        if self.plan.aggregation.public_data is None:
            return None
        from veilfed.data.loading import load_inputs

        inputs = load_inputs(
            self.plan.folder / self.plan.aggregation.public_data, self.plan.task, self.plan.folder
        )
        count = len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)
        if not count:
            raise VeilfedError(f"{self.plan.aggregation.public_data} holds no records.")
        return Records(inputs, np.zeros(count, np.int64))

    def _first_bound(self) -> float:
        """Later bounds follow from the sums."""
        reach = self.strategy.reach(local_steps(self.plan, max(self.sizes.values())))
        if self.compressor.ring.itemsize < 4:
            # Few levels must go to typical values. What exceeds them is carried over.
            bound = 8 * reach / math.sqrt(self.strategy.size)
        else:
            bound = reach * (32 if self.plan.privacy.enabled else 512)
        return min(max(self.compressor.bound or bound, MIN_BOUND), MAX_BOUND)
