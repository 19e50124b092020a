"""The coordinator's view of the sites: copies of their ledgers, and requests to them."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from dp.ledger import Entry, LedgerCopy, LineError
from feddaaw.checks import check_number
from feddaaw.errors import FeddaawError
from feddaaw.paper import Resources
from feddaaw.standing import Standing, update
from protocol import rounds_pb2 as wire
from protocol.link import Link, Packet
from secure_agg.errors import PeerError
from veilfed.agreement.run_folder import RunFolder
from veilfed.federation.job import Job
from veilfed.text import one_line
from veilfed.workloads.training.signals import read_signal
from veilfed.workloads.weighting import Candidate

log = logging.getLogger(__name__)

Payload = bytes | memoryview
Receiver = Callable[[str, Any, Payload], None]

# The kinds of ledger entry that may come after each kind.
_MAY_FOLLOW = {
    "": ("approval",),
    "approval": ("enter", "close"),
    "enter": ("enter", "spend", "close"),
    "spend": ("enter", "close"),
    "close": (),
}


class _OutOfPlace(Exception):
    pass


class Member:
    """All of it follows from the site's signed ledger, so a restart loses none of it."""

    def __init__(self, job: Job, name: str, folder: RunFolder) -> None:
        self._job, self.name = job, name
        # The site keeps the original, and sends again what a power cut here loses.
        self.ledger = LedgerCopy(folder.ledger(name), job.verifier(name), sync=False)
        self.standing = Standing()
        self.releases = 0
        self.spend: Entry = {}
        self.closed = False
        self.fault: str | None = None
        self.bandwidth = 0.0
        self._load: tuple[float, float] | None = None
        self._last_kind, self._entered = "", (0, 0)
        self.take_in(self.ledger.entries())

    @property
    def active(self) -> bool:
        return not self.closed and not self.fault and self.releases < self._job.cap

    @property
    def epsilon(self) -> float | None:
        return self.spend.get("epsilon", 0.0) if self._job.plan.privacy.enabled else None

    @property
    def head(self) -> list[int | str]:
        return [self.ledger.length, self.ledger.head]

    def candidate(self) -> Candidate:
        resources = Resources(*self._load, self.bandwidth) if self._load else None
        size = self._job.sizes[self.name]
        return Candidate(self.standing, size, self._job.cap - self.releases, resources)

    def take_in(self, entries: Iterable[Entry], now: tuple[int, int] | None = None) -> None:
        """A line that no honest site would write by attempt `now` ends this site's part."""
        for entry in entries:
            try:
                if not self.fault:
                    self._take_in(entry, now)
            except (KeyError, TypeError, FeddaawError, _OutOfPlace):
                self.fault = f"line {entry['index'] + 1} of its ledger is not one of this run"

    def _take_in(self, entry: Entry, now: tuple[int, int] | None) -> None:
        kind, last = entry["kind"], self._last_kind
        if kind not in _MAY_FOLLOW[last]:
            raise _OutOfPlace
        self._last_kind = kind
        if kind == "approval" and entry["run"] != self._job.agreement.digest:
            raise _OutOfPlace
        if kind == "enter":
            self._take_in_enter(entry, now)
        elif kind == "spend":
            self._take_in_spend(entry)
        self.closed = kind == "close"

    def _take_in_enter(self, entry: Entry, now: tuple[int, int] | None) -> None:
        entered = entry["round"], entry["attempt"]
        if not self._entered < entered <= (now or entered):
            raise _OutOfPlace
        self._entered = entered
        if "cpu" in entry:
            load = Resources(entry["cpu"], entry["memory"], 0)
            self._load = load.cpu, load.memory

    def _take_in_spend(self, entry: Entry) -> None:
        if (entry["round"], entry["attempt"]) != self._entered:
            raise _OutOfPlace
        if self._job.plan.privacy.enabled:
            for key in ("epsilon", "epsilon_guarantee"):
                check_number(key, entry[key], 0)
        for release in entry["releases"]:
            check_number(release["records"], release["noise_multiplier"], 0)
        if "signals" in entry:
            self.standing = update(self.standing, read_signal(entry["signals"]))
        self.releases, self.spend = self.releases + 1, entry


class Conversation:
    """The requests of one attempt. A site that fails a step is noted, and left out of the rest."""

    def __init__(
        self, members: Mapping[str, Member], link: Link, when: tuple[int, int], timeout: float
    ) -> None:
        self._members, self._link, self._when, self._timeout = members, link, when, timeout
        self.dropped: dict[str, str] = {}
        self.bytes_up = self.bytes_down = 0

    def ask(
        self,
        sites: Iterable[str],
        step: str,
        message: Callable[[str], Any],
        expected: str,
        receive: Receiver,
        payload: Payload = b"",
    ) -> list[str]:
        """Send each site `message(site)`, and return those whose answer `receive` accepted."""
        requests = {
            site: Packet(self._header(site, step, message(site)), payload) for site in sites
        }
        self.bytes_down += sum(map(len, requests.values()))
        answered, start = set(), time.perf_counter()
        for site, packet in self._link.exchange(requests, self._timeout):
            self.bytes_up += len(packet)
            if step == "announce":
                self._members[site].bandwidth = len(requests[site]) / (time.perf_counter() - start)
            try:
                receive(site, self._read(site, packet.header, expected), packet.payload)
                answered.add(site)
            except PeerError as error:
                self.dropped[site] = one_line(str(error))
        for site in (site for site in requests if site not in answered):
            reason = self.dropped.setdefault(site, f"It did not answer with its {expected}.")
            log.info("%s dropped out of round %d, attempt %d: %r", site, *self._when, reason)
        return [site for site in requests if site in answered]

    def _header(self, site: str, step: str, message: Any) -> bytes:
        request = wire.Request(
            ledger_line=self._members[site].ledger.last_line,
            round=self._when[0],
            attempt=self._when[1],
            **{step: message},
        )
        return request.SerializeToString()

    def _read(self, site: str, header: bytes, expected: str) -> Any:
        # Outside an attempt, a site may still owe lines of any earlier one.
        member, now = self._members[site], self._when if self._when[1] else None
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
