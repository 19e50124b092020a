"""The coordinator's requests in one attempt, and what it makes of the replies."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from dp.ledger import LineError
from protocol import rounds_pb2 as wire
from protocol.link import Link, Packet
from secure_agg.errors import Aborted, PeerError
from veilfed.federation.journal import Journal
from veilfed.federation.members import Member
from veilfed.federation.steps import Message, Payload, Step
from veilfed.text import one_line

WITHDREW = "It withdrew from the run."

log = logging.getLogger(__name__)


class Question(NamedTuple):
    """Each site gets `message(site)`. `receive` raises PeerError for a reply that is no good."""

    sites: Sequence[str]
    step: Step
    message: Callable[[str], Any] = lambda site: wire.Empty()
    receive: Callable[[str, Message], None] = lambda site, reply: None
    payload: Payload = b""
    needed: int = 0  # answers, for the attempt to go on


# Yields each question, and is sent the sites whose answers were accepted.
Questions = Generator[Question, list[str], None]


class Conversation:
    """A site that fails a step is noted, and left out of the rest.

    Given the journal of an attempt that was cut short, it answers from that as far as it goes.
    """

    def __init__(
        self,
        members: Mapping[str, Member],
        link: Link,
        when: tuple[int, int],
        timeout: float,
        journal: Journal | None = None,
    ) -> None:
        self.members, self._link, self.when, self._timeout = members, link, when, timeout
        self.journal, earlier = journal, journal.earlier if journal else wire.Journal()
        self._earlier = deque(earlier.steps)
        self.is_taken_up = bool(self._earlier)
        self.dropped = dict(earlier.dropped)
        self.bytes_up, self.bytes_down = earlier.bytes_up, earlier.bytes_down
        self._accepted: dict[str, wire.Reply] = {}

    @property
    def recalls(self) -> bool:
        """Whether the next answers, or those that are being received, are from the journal."""
        return bool(self._earlier)

    def ask(self, question: Question, ahead: "Preparation | None" = None) -> list[str]:
        """Returns the sites whose answers were accepted. A question of `ahead` rides along."""
        if self._earlier:
            return self._recall(question)
        # Keys and shares cost nothing, so before the vectors a restart simply begins again.
        if self.journal and question.step not in (Step.KEYS, Step.NOTE, Step.SHARES):
            news = self.journal.news
            news.dropped.update(self.dropped)
            news.bytes_up, news.bytes_down = self.bytes_up, self.bytes_down
            self.journal.sync()
        requests, rider = self.requests(question), ahead.question if ahead else None
        riding = ahead.talk.requests(rider) if ahead and rider else {}
        packets = riding | requests
        for site in requests.keys() & riding.keys():
            extra = wire.Request(ahead=riding[site].header).SerializeToString()
            packets[site] = Packet(requests[site].header + extra, question.payload)
        spare = min(len(each.sites) - each.needed for each in (question, rider or question))
        start = time.perf_counter()
        for site, packet in self._link.exchange(packets, self._timeout, len(packets) - spare):
            reply = None
            if site in requests:
                reply = self._hear(question, site, packet)
                if question.step is Step.VECTOR:
                    moved = len(requests[site]) + len(packet)
                    self.members[site].bandwidth = moved / (time.perf_counter() - start)
            if ahead and rider and site in riding and (site not in requests or reply):
                self.bytes_up -= len(reply.ahead) if reply else 0
                ahead.talk._hear(rider, site, Packet(reply.ahead) if reply else packet)
        if ahead and rider:
            ahead.go_on(ahead.talk._conclude(rider))
        return self._conclude(question)

    def requests(self, question: Question) -> dict[str, Packet]:
        packets = {}
        for site in question.sites:
            request = wire.Request(
                ledger_line=self.members[site].ledger.last_line,
                round=self.when[0],
                attempt=self.when[1],
                **{question.step.request: question.message(site)},
            )
            packets[site] = Packet(request.SerializeToString(), question.payload)
        self.bytes_down += sum(map(len, packets.values()))
        return packets

    def hear(self, step: Step, site: str, header: bytes) -> bool:
        """Take a reply that no exchange waited for. Says whether it was accepted."""
        question = Question([site], step)
        self._hear(question, site, Packet(header))
        return bool(self._conclude(question))

    def _hear(self, question: Question, site: str, packet: Packet) -> wire.Reply | None:
        self.bytes_up += len(packet)
        reply, expected = None, question.step.reply
        try:
            reply = self._read(site, packet.header)
            step = reply.WhichOneof("step")
            if step == "refusal":
                raise PeerError(f"It refused: {reply.refusal}")
            if step not in (expected, None):
                raise PeerError(f"{site} sent {step} in place of its {expected}.")
            if step:
                question.receive(site, Message(getattr(reply, step), packet.payload))
                self._accepted[site] = reply
        except PeerError as error:
            self.dropped[site] = one_line(str(error))
        return reply

    def _read(self, site: str, header: bytes) -> wire.Reply:
        # Outside an attempt, a site may still owe lines of any earlier one.
        member, now = self.members[site], self.when if self.when[1] else None
        try:
            reply = wire.Reply.FromString(header)
            member.take_in(member.ledger.extend(reply.ledger_lines), now)
        except DecodeError:
            raise PeerError(f"The reply of {site} is malformed.") from None
        except LineError as error:
            raise PeerError(
                f"Line {error.number} of the ledger of {site}: {error.reason}."
            ) from None
        if member.fault:
            raise PeerError(f"{site} is left out: {member.fault}.")
        return reply

    def _conclude(self, question: Question) -> list[str]:
        accepted, self._accepted, kind = self._accepted, {}, question.step.reply
        for site in (site for site in question.sites if site not in accepted):
            if site in self._link.withdrawals():
                self.dropped[site] = WITHDREW
                continue
            missing = (
                "finish its training" if question.step is Step.TRAIN else f"answer with its {kind}"
            )
            reason = self.dropped.setdefault(site, f"It did not {missing}.")
            where = {"site": site, "round": self.when[0], "attempt": self.when[1]}
            log.info("site dropped out", extra=where | {"reason": reason})
        if self.journal:
            replies = {s: wire.Reply(**{kind: getattr(r, kind)}) for s, r in accepted.items()}
            self.journal.news.steps.add(replies=replies)
        return [site for site in question.sites if site in accepted]

    def _recall(self, question: Question) -> list[str]:
        replies = self._earlier[0].replies
        sites = [site for site in question.sites if site in replies]
        try:
            for site in sites:
                question.receive(site, Message(getattr(replies[site], question.step.reply)))
        except PeerError as error:
            raise Aborted(f"It could not be taken up after a restart. {error}") from None
        self._earlier.popleft()
        return sites


class Preparation:
    """The steps of an attempt that need no state, one question at a time."""

    def __init__(self, talk: Conversation, questions: Questions) -> None:
        self.talk, self._questions = talk, questions
        self.question: Question | None = next(questions)
        self.failure: Aborted | None = None

    def go_on(self, answered: list[str]) -> None:
        try:
            self.question = self._questions.send(answered)
        except StopIteration:
            self.question = None
        except Aborted as error:
            self.question, self.failure = None, error

    def complete(self) -> None:
        """Ask what has not ridden along. Raises Aborted if too few sites are there."""
        while self.question:
            self.go_on(self.talk.ask(self.question))
        if self.failure:
            raise self.failure
