"""The coordinator's view of the sites: copies of their ledgers, and requests to them."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError
from pydantic import ValidationError

from dp.errors import DpError
from dp.history import History
from dp.ledger import Entry, LedgerCopy, LineError
from feddaaw.errors import FeddaawError
from feddaaw.paper import Resources
from feddaaw.standing import Standing, update
from protocol import rounds_pb2 as wire
from protocol.link import Link, Packet
from secure_agg.errors import PeerError
from veilfed.agreement.entries import SITE_ENTRY, ApprovalEntry, EnterEntry, SpendEntry
from veilfed.agreement.run_folder import RunFolder
from veilfed.federation.job import Job
from veilfed.federation.steps import Message, Payload, Step
from veilfed.text import one_line
from veilfed.workloads.weighting import Candidate, read_signal

log = logging.getLogger(__name__)


class Member:
    """All of it follows from the site's signed ledger, so a restart loses none of it."""

    def __init__(self, job: Job, name: str, folder: RunFolder) -> None:
        self._job, self.name = job, name
        # The site keeps the original, and sends again what a power cut here loses.
        self.ledger = LedgerCopy(folder.ledger(name), partial(job.verify, name), sync=False)
        self.standing = Standing()
        self.fault: str | None = None
        self.bandwidth = 0.0
        self._history: History | None = None  # until the site has shown its approval
        self._load: tuple[float, float] | None = None
        self.take_in(self.ledger.entries())

    @property
    def releases(self) -> int:
        return self._history.releases if self._history else 0

    @property
    def spend(self) -> Entry:
        return self._history.last_spend if self._history else {}

    @property
    def is_open(self) -> bool:
        return not self.fault and not (self._history and self._history.closed)

    @property
    def epsilon(self) -> float | None:
        return self.spend.get("epsilon", 0.0) if self._job.terms.private else None

    @property
    def head(self) -> list[int | str]:
        return [self.ledger.length, self.ledger.head]

    def can_afford(self, share: float | None) -> bool:
        fits = self._history is None or self._history.has_room(share)
        return self.is_open and fits and self.releases < self._job.terms.cap

    def candidate(self) -> Candidate:
        terms = self._job.terms
        resources = Resources(*self._load, self.bandwidth) if self._load else None
        return Candidate(
            self.standing, terms.sizes[self.name], terms.cap - self.releases, resources
        )

    def take_in(self, entries: Iterable[Entry], now: tuple[int, int] | None = None) -> None:
        """A line that no honest site would write by attempt `now` ends this site's part."""
        for entry in entries:
            with suppress(ValidationError, DpError, FeddaawError):
                if self.fault or self._follows(entry, now):
                    continue
            self.fault = f"line {entry['index'] + 1} of its ledger is not one of this run"

    def _follows(self, entry: Entry, now: tuple[int, int] | None) -> bool:
        typed, private = SITE_ENTRY.validate_python(entry), self._job.terms.private
        if self._history is None:
            ours = isinstance(typed, ApprovalEntry) and typed.run == self._job.agreement.digest
            self._history = History(typed.terms) if ours else None
            return ours and typed.terms.private == private
        if isinstance(typed, EnterEntry):
            if typed.when > (now or typed.when):
                return False
            if typed.cpu is not None or typed.memory is not None:
                load = Resources(entry.get("cpu", -1), entry.get("memory", -1), 0)
                self._load = load.cpu, load.memory
        if isinstance(typed, SpendEntry):
            if private and None in (typed.epsilon, typed.epsilon_guarantee):
                return False
            if "signals" in entry:
                self.standing = update(self.standing, read_signal(entry["signals"]))
        self._history.follow(entry)
        return True


class Conversation:
    """The requests of one attempt. A site that fails a step is noted, and left out of the rest."""

    def __init__(
        self, members: Mapping[str, Member], link: Link, when: tuple[int, int], timeout: float
    ) -> None:
        self.members, self._link, self._when, self._timeout = members, link, when, timeout
        self.dropped: dict[str, str] = {}
        self.bytes_up = self.bytes_down = 0

    def ask(
        self,
        sites: Iterable[str],
        step: Step,
        message: Callable[[str], Any],
        receive: Callable[[str, Message], None],
        payload: Payload = b"",
    ) -> list[str]:
        """Send each site `message(site)`, and return those whose answer `receive` accepted."""
        requests = {
            site: Packet(self._header(site, step.request, message(site)), payload) for site in sites
        }
        self.bytes_down += sum(map(len, requests.values()))
        answered, start = set(), time.perf_counter()
        for site, packet in self._link.exchange(requests, self._timeout):
            self.bytes_up += len(packet)
            if step.request == "announce":
                self.members[site].bandwidth = len(requests[site]) / (time.perf_counter() - start)
            try:
                receive(site, Message(self._read(site, packet.header, step.reply), packet.payload))
                answered.add(site)
            except PeerError as error:
                self.dropped[site] = one_line(str(error))
        for site in (site for site in requests if site not in answered):
            reason = self.dropped.setdefault(site, f"It did not answer with its {step.reply}.")
            log.info("%s dropped out of round %d, attempt %d: %r", site, *self._when, reason)
        return [site for site in requests if site in answered]

    def _header(self, site: str, step: str, message: Any) -> bytes:
        request = wire.Request(
            ledger_line=self.members[site].ledger.last_line,
            round=self._when[0],
            attempt=self._when[1],
            **{step: message},
        )
        return request.SerializeToString()

    def _read(self, site: str, header: bytes, expected: str) -> Any:
        # Outside an attempt, a site may still owe lines of any earlier one.
        member, now = self.members[site], self._when if self._when[1] else None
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
        step = reply.WhichOneof("step")
        if step == "refusal":
            raise PeerError(f"It refused: {reply.refusal}")
        if step != expected:
            raise PeerError(f"{site} sent {step or 'nothing'} in place of its {expected}.")
        return getattr(reply, expected)
