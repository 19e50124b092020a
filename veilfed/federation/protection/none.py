"""No protection, for baselines: the coordinator sees each site's noised vector."""

import numpy as np

from protocol import rounds_pb2 as wire
from secure_agg.errors import Aborted, PeerError
from veilfed.federation.attempt import Attempt
from veilfed.federation.protection.base import (
    CoordinatorEnd,
    Exchanges,
    Notes,
    Protection,
    SiteEnd,
    Summing,
)
from veilfed.federation.steps import Message, Payload, Step
from veilfed.federation.weights import Weights


class _Site(SiteEnd):
    def prepare(self, attempt: Attempt, note: bytes) -> Exchanges[Notes]:
        others = yield Message(note)
        return {**others.content.notes, self.identity.name: note}


class _Coordinator(CoordinatorEnd):
    def collect(self, summing: Summing) -> None:
        attempt, notes = summing.attempt, {}
        summing.total = total = np.zeros(attempt.size, attempt.ring)

        def add_note(site: str, note: Message) -> None:
            summing.check_note(site, note.content)
            notes[site] = note.content

        def add(site: str, vector: Payload) -> None:
            if memoryview(vector).nbytes != total.nbytes:
                raise PeerError(f"The vector of {site} does not have {total.nbytes:,} bytes.")
            np.add(total, np.frombuffer(vector, total.dtype), out=total)

        sites = summing.announce(Step.NOTE, add_note)
        self._require(len(sites))
        message, weights = wire.Notes(notes=notes), Weights(self.workload, attempt, notes)
        summing.take_vectors(sites, Step.PLAIN_VECTOR, lambda _: message, weights, add)
        self._require(len(summing.weights))

    def _require(self, answers: int) -> None:
        if answers < (needed := self.job.terms.quorum.min_sites):
            raise Aborted(f"Only {answers} sites answered, of {needed} needed.")


class NoProtection(Protection):
    name, site_end, coordinator_end = "none", _Site, _Coordinator
    steps = (Step.NOTE, Step.PLAIN_VECTOR)
