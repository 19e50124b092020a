"""Which site is on which stream, and what each still owes. Implements Link; holds no socket."""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from protocol.errors import Interrupted, Occupied
from protocol.frames import check_packet
from protocol.link import Packet
from protocol.settings import LONGEST_WAIT_SECONDS
from protocol.uploads import Uploads

# How long an exchange waits for a site whose stream has dropped.
RECONNECT_GRACE_SECONDS = 5.0
# And how many times longer if it would fail without that site.
GRACES_FOR_A_QUORUM = 18


@dataclass(eq=False)
class Stream:
    site: str
    process: bytes
    cancel: Callable[[], object]
    working_on: "Exchange | None" = None
    wake: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class Exchange:
    unanswered: dict[str, Packet]
    uploads: Uploads
    still_needed: int = 0
    id: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    sent_to: dict[str, bytes] = field(default_factory=dict)  # site -> process
    replies: deque[tuple[str, bytes, BinaryIO]] = field(default_factory=deque)
    failure: OSError | None = None


class Switchboard:
    """One thread calls the Link methods. Each stream's thread calls the others."""

    def __init__(self, payload_limit: int, upload_folder: Path | None, grace: float) -> None:
        self._payload_limit = payload_limit
        self._upload_folder = upload_folder
        self._grace = grace
        self._changed = threading.Condition()
        self._streams: dict[str, Stream] = {}
        self._started = time.monotonic()
        self._lost_at: dict[str, float] = {}
        self._asked: dict[str, Exchange] = {}  # by site, the newest that is not over
        self._posted: dict[str, Exchange] = {}
        self._withdrawals: dict[str, bytes] = {}
        self._processes: dict[str, bytes] = {}
        self.restarts = 0
        self.goodbyes: dict[str, str] = {}
        self._closed = self._interrupted = False

    def connected(self) -> frozenset[str]:
        with self._changed:
            return frozenset(self._streams)

    def wait_for(self, enough: Callable[[frozenset[str]], bool], timeout: float) -> frozenset[str]:
        deadline = time.monotonic() + timeout
        with self._changed:
            while not enough(self._ready()) and (remaining := deadline - time.monotonic()) > 0:
                self._wait(remaining)
            return self._ready()

    def exchange(
        self, requests: Mapping[str, Packet], timeout: float, enough: int = 0
    ) -> Iterator[tuple[str, Packet]]:
        deadline, exchange = time.monotonic() + timeout, self._start(requests, enough)
        try:
            while reply := self._next_reply(exchange, deadline):
                site, header, file = reply
                yield site, Packet(header, exchange.uploads.take(file))
        finally:
            self._end(exchange, requests)

    def post(self, requests: Mapping[str, Packet]) -> None:
        self._posted |= {site: self._start({site: request}) for site, request in requests.items()}

    def arrivals(self, wait: bool) -> list[tuple[str, bytes | None]]:
        def over() -> list[str]:
            now = time.monotonic()
            return [site for site, post in self._posted.items() if self._hope(post) <= now]

        with self._changed:
            if wait and not over():
                self._wait(LONGEST_WAIT_SECONDS)
            posts = {site: self._posted.pop(site) for site in over()}
            for site, post in posts.items():
                self._end(post, [site])
        return [
            (site, post.replies[0][1] if post.replies else None) for site, post in posts.items()
        ]

    def dismiss(self, site: str, reason: str) -> None:
        with self._changed:
            self.goodbyes[site] = reason
            if site in self._streams:
                self._streams[site].wake.set()

    def withdrawals(self) -> Mapping[str, bytes]:
        with self._changed:
            return dict(self._withdrawals)

    def missed(self) -> set[str]:
        """The lost sites that a request still waits for."""
        with self._changed:
            owing = {site for site, exchange in self._asked.items() if site in exchange.unanswered}
            return owing - self._streams.keys()

    def clock(self) -> dict[str, float]:
        return {}

    def withdraw(self, site: str, signature: bytes) -> None:
        with self._changed:
            self._withdrawals[site] = signature
            if site in self._asked:
                self._asked[site].unanswered.pop(site, None)
            self._changed.notify_all()

    def join(self, stream: Stream) -> None:
        """A process replaces its own old stream, which may not yet know that it is dead."""
        with self._changed:
            old = self._streams.get(stream.site)
            if old and old.process != stream.process:
                raise Occupied
            self._streams[stream.site] = stream
            self.restarts += self._processes.get(stream.site, stream.process) != stream.process
            self._processes[stream.site] = stream.process
            # A restarted site has lost its masking secrets, so waiting for it would be in vain.
            exchange = self._asked.get(stream.site)
            if exchange and exchange.sent_to.get(stream.site, stream.process) != stream.process:
                exchange.unanswered.pop(stream.site, None)
            self._changed.notify_all()
        if old:
            old.wake.set()
            old.cancel()

    def leave(self, stream: Stream) -> bool:
        """Return whether this left the site without a stream."""
        with self._changed:
            current = self._streams.get(stream.site) is stream
            if current:
                del self._streams[stream.site]
                self._lost_at[stream.site] = time.monotonic()
                self._changed.notify_all()
        stream.wake.set()
        return current

    def next_request(self, stream: Stream) -> tuple[Exchange, Packet] | None:
        """Block until there is a request for this stream. None means that the stream is over."""
        while True:
            with self._changed:
                stream.wake.clear()
                over = self._closed or stream.site in self.goodbyes
                if over or self._streams.get(stream.site) is not stream:
                    return None
                exchange = self._asked.get(stream.site)
                if exchange and stream.site in exchange.unanswered:
                    exchange.sent_to[stream.site] = stream.process
                    stream.working_on = exchange
                    return exchange, exchange.unanswered[stream.site]
            stream.wake.wait()

    def deliver(self, stream: Stream, exchange: Exchange, header: bytes, file: BinaryIO) -> None:
        with self._changed:
            if exchange.unanswered.pop(stream.site, None) is None:
                file.close()
            else:
                exchange.replies.append((stream.site, header, file))
                exchange.still_needed -= 1
            stream.working_on = None
            self._changed.notify_all()

    def give_up(self, stream: Stream, exchange: Exchange, failure: OSError | None = None) -> None:
        """Expect no reply on this stream. A failure is our own, and ends the exchange."""
        with self._changed:
            exchange.unanswered.pop(stream.site, None)
            exchange.failure = exchange.failure or failure
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for stream in self._streams.values():
                stream.wake.set()

    def interrupt(self, wanted: bool = True) -> None:
        """Make each wait and exchange raise Interrupted, until this is called with False."""
        with self._changed:
            self._interrupted = wanted
            self._changed.notify_all()

    def _wait(self, seconds: float) -> None:
        if self._interrupted:
            raise Interrupted
        self._changed.wait(min(seconds, LONGEST_WAIT_SECONDS))

    def _start(self, requests: Mapping[str, Packet], enough: int = 0) -> Exchange:
        for request in requests.values():
            check_packet(request, self._payload_limit)
        with self._changed:
            asked = {site: requests[site] for site in requests if site not in self._withdrawals}
            exchange = Exchange(asked, Uploads(self._upload_folder), enough)
            self._asked |= dict.fromkeys(asked, exchange)
            for site in asked.keys() & self._streams.keys():
                self._streams[site].wake.set()
        return exchange

    def _end(self, exchange: Exchange, sites: Iterable[str]) -> None:
        with self._changed:
            exchange.unanswered.clear()
            for _, _, file in exchange.replies:
                file.close()
            for site in sites:
                if self._asked.get(site) is exchange:
                    del self._asked[site]

    def _ready(self) -> frozenset[str]:
        # A site that still owes an old reply is slow or frozen; asking it again would cost
        # every round a whole deadline.
        return frozenset(site for site, stream in self._streams.items() if not stream.working_on)

    def _next_reply(
        self, exchange: Exchange, deadline: float
    ) -> tuple[str, bytes, BinaryIO] | None:
        with self._changed:
            while not exchange.replies and not exchange.failure:
                if (remaining := min(deadline, self._hope(exchange)) - time.monotonic()) <= 0:
                    return None
                self._wait(remaining)
            if exchange.failure:
                raise exchange.failure
            return exchange.replies.popleft()

    def _hope(self, exchange: Exchange) -> float:
        """Until when another reply may come."""
        if not self._streams.keys().isdisjoint(exchange.unanswered):
            return math.inf
        needed = 0 < exchange.still_needed <= len(exchange.unanswered)
        grace = self._grace * (GRACES_FOR_A_QUORUM if needed else 1)
        lost = (self._lost_at.get(site, self._started) for site in exchange.unanswered)
        return max(lost, default=-math.inf) + grace
