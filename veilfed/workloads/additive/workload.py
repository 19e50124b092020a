"""Trains an additive model: each round is one histogram over all of a site's units."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from dp.gate import Spend
from dp.queries import RowVectors, bounded_sum, row_masses
from dp.randomness import NORMAL_BOUND, Randomness
from secure_agg.errors import PeerError
from veilfed.agreement.files import write_atomically
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.models.additive import FILE_HEADER, AdditiveLayout
from veilfed.workloads.additive.boosting import Boosting
from veilfed.workloads.additive.queries import Asked, Histograms, places_in
from veilfed.workloads.base import (
    SERVER,
    Outcome,
    RoundSum,
    Shape,
    SiteWork,
    State,
    Turn,
    Workload,
)
from veilfed.workloads.calibration import Calibration, has_begun, line_in
from veilfed.workloads.pacing import Unpaced
from veilfed.workloads.site_records import SiteRecords
from veilfed.workloads.studies.columns import made_up_records
from veilfed.workloads.studies.workload import UNDERSTATEMENT
from veilfed.workloads.training.state import StateFormat
from veilfed.workloads.weighting import BySize

CHUNK_VALUES = 2**16
# What only boosting itself reads.
_KEPT_BACK = {"step", "seen", "curvature", "average", "filled"}


class AdditiveTraining(Workload):
    def __init__(self, terms: RunTerms) -> None:
        super().__init__(terms)
        self.layout = AdditiveLayout(self.plan)
        self.weighting = BySize(task_for(self.plan.task), self.plan.rounds)
        self.histograms = Histograms(self.plan.task, self.layout)
        self.calibration = Calibration(terms)
        self._boosting = Boosting(self.plan, self.layout, self.histograms)
        first = self.first_state()
        self._whole, self._part = StateFormat(first), StateFormat(self.for_sites(first))
        self.most_bytes = self._whole.bytes
        # After the knots' cells come the labels' or, for a regression, two for its errors.
        self.most_values = max(
            first["model"].size + max(self.layout.logits, 2), self.calibration.size
        )

    def at_site(
        self, site: str, records: Records, coins: Randomness, fresh: Randomness, pacer: Unpaced
    ) -> SiteWork:
        example = made_up_records(self.plan.task)
        held = SiteRecords(self.terms, site, records, example, self.placed, coins, fresh, pacer)
        return _SiteHistograms(self, held)

    def first_state(self) -> State:
        return self._boosting.start() | self.calibration.start(None)

    def shape(self, state: State) -> Shape:
        return Shape(self.calibration.size if has_begun(state) else self.histograms.size(state))

    def bound(self, state: State) -> float:
        noise = self.terms.any_site.train.noise_std
        return UNDERSTATEMENT * max(self.terms.sizes.values()) + NORMAL_BOUND * noise

    def apply(self, state: State, summed: RoundSum) -> State:
        sizes = self.terms.sizes
        seen, declared = sum(sizes[site] for site in summed.sites), sum(sizes.values())
        if has_begun(state):
            return self.calibration.apply(state, summed.values / seen, summed)
        # Sums of different rounds are compared, so each is scaled up to all sites.
        noise = self.terms.any_site.train.noise_std * math.sqrt(len(summed.sites))
        total, noise = summed.values * (declared / seen), noise * declared / seen
        state = self._boosting.apply(state, summed.round, total, noise, declared)
        return self.calibration.begun(state, summed.round, state["average"])

    def for_sites(self, state: State) -> State:
        kept_back = (key for key in state if key in _KEPT_BACK or key.startswith(SERVER))
        return {key: state[key] for key in state.keys() - kept_back}

    def final(self, state: State) -> State:
        return self.for_sites(state) | {"model": state.get("average", state["model"])}

    def pack(self, state: State) -> bytes:
        return (self._whole if "average" in state else self._part).pack(state)

    def unpack(self, payload: bytes, whole: bool) -> State:
        state = (self._whole if whole else self._part).unpack(payload)
        ends = [end for term in self.layout.terms for end in (term.span.start, term.span.stop - 1)]
        sound = state["knots"][[*ends, -1]].all() and state["knots"].min() >= 0
        if not (sound and state["asked"][0] <= max(Asked) and state["reach"][0] > 0):
            raise PeerError("The additive model's knots or its query are malformed.")
        return state

    def result(self, state: State) -> State:
        values, intercept = state["model"][:-1], state["model"][-1]
        if line := line_in(state):
            values = line.slope * values
            intercept = line.slope * intercept + line.offsets_for(len(intercept))
        tensors = {"values": values, "intercept": intercept, "counts": state["counts"][:-1]}
        tensors["evidence"] = state["evidence"]
        return {name: array.astype(np.float32) for name, array in tensors.items()}

    def save(
        self, outcome: Outcome, folder: RunFolder, site: str = "", secrets: Path | None = None
    ) -> None:
        content = safetensors.numpy.save(self.result(outcome.state), FILE_HEADER)
        write_atomically(folder.model, content)

    def predictor(self, records: Records, site: str = "") -> Callable[[State], np.ndarray]:
        places = places_in(self.placed(records))

        def outputs(state: State) -> np.ndarray:
            model = self.result(state)
            return self.layout.outputs_at(model["values"], model["intercept"], places)

        return outputs

    def rows(self, state: State, records: Records) -> Iterator[RowVectors]:
        """In chunks that stay in the processor's cache."""
        step = max(64, CHUNK_VALUES // (2 * len(self.layout.terms) * self.layout.logits))
        model = state["model"]
        for start in range(0, len(records), step):
            part = records.select_rows(slice(start, start + step))
            if has_begun(state):
                outputs = self.layout.outputs_at(model, model[-1], places_in(part))
                yield RowVectors(self.calibration.rows(state, outputs, part.targets))
            else:
                yield self.histograms.rows(state, places_in(part), part.targets)

    def placed(self, records: Records) -> Records:
        nodes, beyond = self.layout.places(records.inputs)
        return Records({"nodes": nodes, "beyond": beyond}, records.targets, records.persons)


class _SiteHistograms(SiteWork):
    def __init__(self, workload: AdditiveTraining, held: SiteRecords) -> None:
        self._workload, self._held = workload, held

    def one_sum(self, spend: Spend, turn: Turn, weight: float) -> np.ndarray:
        held, state = self._held, turn.state
        size, kind = self._workload.shape(state).size, (has_begun(state), int(state["asked"][0]))

        def made_up(records: Records) -> np.ndarray:
            return Randomness.seeded(0).normal(size) + self._exact_sum(state, records)

        with held.timed((kind, size), made_up, held.declared), np.errstate(all="ignore"):
            records = held.select(held.train)
            masses = weight * row_masses(records.owners, len(records))
            return spend.query(self._workload.rows(state, records), masses, size, 1.0)

    def trial(self) -> str:
        self._exact_sum(self._workload.first_state(), self._held.select(self._held.train))
        return "Model: the additive model's first histogram ran"

    def _exact_sum(self, state: State, records: Records) -> np.ndarray:
        """Only for made-up rows, and for a trial whose result is dropped."""
        rows, size = self._workload.rows(state, records), self._workload.shape(state).size
        with np.errstate(all="ignore"):
            return bounded_sum(rows, np.ones(len(records)), size, 1.0)
