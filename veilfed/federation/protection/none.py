"""No protection, for baselines: the coordinator sees each site's noised vector."""

import numpy as np

from protocol import rounds_pb2 as wire
from secure_agg.errors import PeerError
from veilfed.federation.attempt import Attempt
from veilfed.federation.conversation import Questions
from veilfed.federation.protection.base import (
    Briefings,
    CoordinatorEnd,
    Exchanges,
    LookAhead,
    Notes,
    Protection,
    SiteEnd,
    SiteSumming,
    Summing,
)
from veilfed.federation.steps import Message, Payload, Step
from veilfed.workloads.base import State


class _SiteSumming(SiteSumming):
    def prepare(self, note: bytes) -> Exchanges[Message]:
        self._note = note
        return (yield Message(note))

    def accept(self, announced: wire.Announce, attempt: Attempt, state: State) -> Notes:
        return {**announced.notes, self.end.identity.name: self._note}


class _Summing(Summing):
    def prepare(self) -> Questions:
        def add_note(site: str, note: Message) -> None:
            self.check_note(site, note.content)
            self._notes[site] = note.content

        self._notes: dict[str, bytes] = {}
        self.require((yield self.opening(Step.NOTE, add_note)))

    def collect(self, brief: Briefings, payload: bytes, look_ahead: LookAhead) -> None:
        self.total = total = np.zeros(self.attempt.size, self.attempt.ring)

        def announce(site: str) -> wire.Announce:
            return wire.Announce(briefing=brief(site), notes=self._notes)

        def add(site: str, vector: Payload) -> None:
            if memoryview(vector).nbytes != total.nbytes:
                raise PeerError(f"The vector of {site} does not have {total.nbytes:,} bytes.")
            np.add(total, np.frombuffer(vector, total.dtype), out=total)

        self.take_vectors(announce, payload, self._notes, add)
        self.require(self.sites)


class _Site(SiteEnd):
    summing = _SiteSumming


class _Coordinator(CoordinatorEnd):
    summing = _Summing


class NoProtection(Protection):
    name, site_end, coordinator_end = "none", _Site, _Coordinator
    steps = (Step.NOTE, Step.VECTOR)
