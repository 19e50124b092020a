"""What a round asks of its protection: one end at each site, and one at the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from protocol import rounds_pb2 as wire
from protocol.keys import Identity
from secure_agg.errors import Aborted, PeerError
from veilfed.federation.attempt import Attempt
from veilfed.federation.conversation import Conversation, Preparation, Question, Questions
from veilfed.federation.job import Job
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
Briefings = Callable[[str], wire.Briefing]
# Draws the next cohort, once this round's signals are in.
LookAhead = Callable[[], Preparation | None]


class SiteSumming(ABC):
    """One attempt at a site. Its secrets are in this object alone, and so in memory only."""

    _upload: Payload = b""

    def __init__(self, end: "SiteEnd", when: tuple[int, int], cohort: Sequence[str]) -> None:
        self.end, self.job, self.when, self.cohort = end, end.job, when, cohort

    @abstractmethod
    def prepare(self, note: bytes) -> Exchanges[Message]:
        """The steps that need no state. Returns the announcement that follows them."""

    @abstractmethod
    def accept(self, announced: wire.Announce, attempt: Attempt, state: State) -> Notes:
        """Returns the notes of the sites that are there."""

    def protect(self, vector: np.ndarray) -> None:
        self._upload = vector.data.cast("B")

    def send(self, attempt: Attempt, weights: Weights) -> Exchanges[None]:
        """The vector, and the steps after it."""
        yield self._take_upload()

    def _take_upload(self) -> Message:
        upload, self._upload = self._upload, b""
        return Message({}, upload)


class SiteEnd:
    """What lasts from one attempt to the next."""

    summing: ClassVar[type[SiteSumming]]
    # With a key, a digest of the result tells the coordinator nothing.
    digest_key: bytes | None = None

    def __init__(self, job: Job, identity: Identity) -> None:
        self.job, self.identity = job, identity

    def join(self, when: tuple[int, int], cohort: Sequence[str]) -> SiteSumming:
        return self.summing(self, when, cohort)

    def open(self, briefing: wire.Briefing, payload: Payload, rounds_done: int) -> State:
        # A view of a reused buffer could change after it was hashed.
        return self.job.workload.unpack(bytes(payload), whole=False)

    def entry_fields(self) -> dict[str, str]:
        """For the ledger, as an attempt is entered."""
        return {}

    def make_key(self) -> Message:
        raise PeerError("This run has no shared key.")


class Summing(ABC):
    """One attempt at the coordinator. `chances` has the cohort, each with its chance of a draw."""

    attempt: Attempt
    total: Any

    def __init__(self, job: Job, talk: Conversation, chances: dict[str, float]) -> None:
        self.job, self.talk, self.chances, self.cohort = job, talk, chances, list(chances)
        self.sites = self.cohort  # those that have answered every step so far
        self.weights: dict[str, int] = {}  # the survivors', in the cohort's order
        self.weight_lines: dict[str, bytes] = {}  # the ledger lines that these stand on
        self.preparation = Preparation(talk, self.prepare())

    @abstractmethod
    def prepare(self) -> Questions:
        """The steps that need no state."""

    @abstractmethod
    def collect(self, brief: Briefings, payload: bytes, look_ahead: LookAhead) -> None:
        """The rest of the sum, once `attempt` is set. Raises Aborted if too few sites stay."""

    def question(
        self, step: Step, message: Callable[[str], Any], receive: Callable[[str, Message], None]
    ) -> Question:
        return Question(self.sites, step, message, receive, b"", self.job.terms.quorum.min_sites)

    def opening(self, step: Step, receive: Callable[[str, Message], None]) -> Question:
        message = wire.Open(cohort=self.cohort, sketch=self.job.workload.sketch)
        return self.question(step, lambda _: message, receive)

    def require(self, sites: list[str]) -> None:
        if len(sites) < (needed := self.job.terms.quorum.min_sites):
            raise Aborted(f"Only {len(sites)} sites could go on, of {needed} needed.")
        self.sites = sites

    def check_note(self, site: str, note: bytes) -> None:
        # A note from the journal was checked before the ledger moved on.
        if not self.talk.recalls and note != to_note(self.talk.members[site].standing):
            raise PeerError(f"The standing of {site} does not follow from its ledger.")

    def take_vectors(
        self,
        message: Callable[[str], wire.Announce],
        payload: bytes,
        notes: Notes,
        add: Callable[[str, Payload], None],
    ) -> None:
        """A vector is added only with a spend for it on the site's ledger."""
        weights, signed = Weights(self.job.workload, self.attempt, notes), {}

        def receive(site: str, upload: Message) -> None:
            member = self.talk.members[site]
            signed[site] = weights.signed(site, member.release)
            if member.release["index"] != member.ledger.length - 1:
                raise PeerError(f"The ledger of {site} goes on after the spend for its vector.")
            if not self.talk.recalls:
                add(site, upload.payload)
            self.weight_lines[site] = member.ledger.last_line

        question = self.question(Step.VECTOR, message, receive)._replace(payload=payload)
        self.sites = self.talk.ask(question)
        self.weights = {site: signed[site] for site in self.sites}


class CoordinatorEnd:
    """Holds the state between rounds: here, in the clear."""

    summing: ClassVar[type[Summing]]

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

    def state_bytes(self, state: State) -> int:
        return len(self._workload.pack(self._workload.for_sites(state)))

    def extra_bytes(self, size: int, state: State) -> tuple[int, int]:
        """What the coordinator sends and receives in a round, beside each site's two payloads."""
        return 0, 0

    def payload_limit(self) -> int:
        """No honest packet in this run has a longer payload."""
        vector = self.vector_bytes(self._workload.most_values + PAYLOAD_MARGIN)
        return max(vector, self._workload.most_bytes) + PAYLOAD_MARGIN
