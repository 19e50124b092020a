"""What a round asks of its protection: one end at each site, and one at the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np

from protocol import rounds_pb2 as wire
from protocol.keys import Identity
from secure_agg.errors import PeerError
from veilfed.federation.attempt import Attempt
from veilfed.federation.job import Job
from veilfed.federation.members import Conversation
from veilfed.federation.steps import Message, Payload, Step
from veilfed.federation.weights import Weights, to_note
from veilfed.workloads.base import Shape, State

# Room for the weight and other counts after a vector, and for framing.
PAYLOAD_MARGIN = 4096

Result = TypeVar("Result")
# Yields a site's reply to each step, and is sent the next request.
Exchanges = Generator[Message, Message, Result]
Notes = Mapping[str, bytes]
Stored = dict[str, bytes]


class SiteEnd(ABC):
    """It serves one attempt at a time, and that attempt's secrets are in memory only."""

    # With a key, a digest of the result tells the coordinator nothing.
    digest_key: bytes | None = None

    def __init__(self, job: Job, identity: Identity) -> None:
        self.job, self.identity = job, identity
        self._upload: Payload = b""

    def open(self, briefing: wire.Briefing, payload: Payload, rounds_done: int) -> State:
        # A view of a reused buffer could change after it was hashed.
        return self.job.workload.unpack(bytes(payload), whole=False)

    def entry_fields(self) -> dict[str, str]:
        """For the ledger, as an attempt is entered."""
        return {}

    def make_key(self) -> Message:
        raise PeerError("This run has no shared key.")

    @abstractmethod
    def prepare(self, attempt: Attempt, note: bytes) -> Exchanges[Notes]:
        """The steps before the vector. Returns the notes of the sites that are still there."""

    def protect(self, vector: np.ndarray) -> None:
        self._upload = vector.data.cast("B")

    def send(self, attempt: Attempt, weights: Weights) -> Exchanges[None]:
        """The vector, and the steps after it."""
        yield self._take_upload()

    def forget(self) -> None:
        self._upload = b""

    def _take_upload(self) -> Message:
        upload, self._upload = self._upload, b""
        return Message({}, upload)


@dataclass
class Summing:
    """One attempt at the coordinator. `announcements` are what each site is told of it."""

    attempt: Attempt
    announcements: Mapping[str, wire.Announce]
    payload: bytes
    talk: Conversation
    weights: dict[str, int] = field(default_factory=dict)  # the survivors', in the cohort's order
    spend_lines: dict[str, bytes] = field(default_factory=dict)
    present: list[str] = field(default_factory=list)  # those that answered to the end
    total: Any = None

    def announce(self, step: Step, receive: Callable[[str, Message], None]) -> list[str]:
        message = self.announcements.__getitem__
        return self.talk.ask(self.attempt.cohort, step, message, receive, self.payload)

    def check_note(self, site: str, note: bytes) -> None:
        if note != to_note(self.talk.members[site].standing):
            raise PeerError(f"The standing of {site} does not follow from its ledger.")

    def take_vectors(
        self,
        sites: list[str],
        step: Step,
        message: Callable[[str], Any],
        weights: Weights,
        add: Callable[[str, Payload], None],
    ) -> None:
        """A vector is added only with a spend for it on the site's ledger."""
        signed = {}

        def receive(site: str, upload: Message) -> None:
            member = self.talk.members[site]
            signed[site] = weights.signed(site, member.spend)
            add(site, upload.payload)
            self.spend_lines[site] = member.ledger.last_line

        self.weights = {site: signed[site] for site in self.talk.ask(sites, step, message, receive)}


class CoordinatorEnd(ABC):
    """Holds the state between rounds: here, in the clear."""

    def __init__(self, job: Job, stored: Stored) -> None:
        self.job, self.workload = job, job.workload
        self.load(stored)

    def load(self, stored: Stored) -> None:
        workload = self.workload
        self._state = workload.unpack(stored["state"], True) if stored else workload.first_state()

    def stored(self) -> Stored:
        return {"state": self.workload.pack(self._state)}

    def set_up(self, talk: Conversation, is_there: Callable[[str], bool]) -> bool:
        """Whatever must come before a round. Says whether there is something new to store."""
        return False

    def shape(self) -> Shape | None:
        return self.workload.shape(self._state)

    def final(self) -> State | None:
        """What the run would end with now, where the coordinator may know that."""
        return self.workload.final(self._state)

    def payload(self, final: bool = False) -> bytes:
        workload = self.workload
        return workload.pack((workload.final if final else workload.for_sites)(self._state))

    def briefing(self, site: str) -> wire.Briefing:
        return wire.Briefing()

    @abstractmethod
    def collect(self, summing: Summing) -> None:
        """Take the steps of one sum. Raises Aborted if too few sites stay."""

    def apply(self, summing: Summing) -> int | None:
        """Returns how many sites carry values over, where the coordinator may know that."""
        applied = self.job.apply_sum(self._state, summing.attempt, summing.weights, summing.total)
        self._state, overflowed = applied
        return overflowed


class Protection:
    name: ClassVar[str]  # as in the plan
    steps: ClassVar[tuple[Step, ...]]
    site_end: ClassVar[type[SiteEnd]]
    coordinator_end: ClassVar[type[CoordinatorEnd]]

    def __init__(self, job: Job) -> None:
        self._workload = job.workload

    def vector_bytes(self, size: int) -> int:
        return size * self._workload.ring.itemsize

    def payload_limit(self) -> int:
        """No honest packet in this run has a longer payload."""
        vector = self.vector_bytes(self._workload.most_values + PAYLOAD_MARGIN)
        return max(vector, self._workload.most_bytes) + PAYLOAD_MARGIN
