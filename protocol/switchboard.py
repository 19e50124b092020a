"""Which site is on which stream, and what each still owes. Implements Link; holds no socket."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from protocol.errors import Refused
from protocol.frames import check_packet
from protocol.link import Packet
from protocol.settings import LONGEST_WAIT_SECONDS
from protocol.uploads import Uploads

# How long an exchange waits for a site whose stream has dropped.
RECONNECT_GRACE_SECONDS = 10.0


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
        self._replaced: dict[str, bytes] = {}
        self._exchange: Exchange | None = None
        self._closed = False

    def connected(self) -> frozenset[str]:
        with self._changed:
            return frozenset(self._streams)

    def wait_for(self, enough: Callable[[frozenset[str]], bool], timeout: float) -> frozenset[str]:
        deadline = time.monotonic() + timeout
        with self._changed:
            while not enough(self._ready()) and (remaining := deadline - time.monotonic()) > 0:
                self._changed.wait(min(remaining, LONGEST_WAIT_SECONDS))
            return self._ready()

    def exchange(
        self, requests: Mapping[str, Packet], timeout: float
    ) -> Iterator[tuple[str, Packet]]:
        for request in requests.values():
            check_packet(request, self._payload_limit)
        deadline = time.monotonic() + timeout
        exchange = Exchange(dict(requests), Uploads(self._upload_folder))
        with self._changed:
            self._exchange = exchange
            for site in requests.keys() & self._streams.keys():
                self._streams[site].wake.set()
        try:
            while reply := self._next_reply(exchange, deadline):
                site, header, file = reply
                yield site, Packet(header, exchange.uploads.take(file))
        finally:
            with self._changed:
                exchange.unanswered.clear()
                for _, _, file in exchange.replies:
                    file.close()

    def join(self, stream: Stream) -> None:
        """A site's newest stream replaces its old one, which may not yet know that it is dead."""
        with self._changed:
            if self._replaced.get(stream.site) == stream.process:
                raise Refused(
                    f"Another process has connected with the keys of {stream.site}. "
                    "Run one copy of a site at a time."
                )
            old = self._streams.get(stream.site)
            if old and old.process != stream.process:
                self._replaced[stream.site] = old.process
            self._streams[stream.site] = stream
            # A restarted site has lost its masking secrets, so waiting for it would be in vain.
            exchange = self._exchange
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
                if self._closed or self._streams.get(stream.site) is not stream:
                    return None
                exchange = self._exchange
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

    def _ready(self) -> frozenset[str]:
        # A site that still owes an old reply is slow or frozen; asking it again would cost
        # every round a whole deadline.
        return frozenset(site for site, stream in self._streams.items() if not stream.working_on)

    def _next_reply(
        self, exchange: Exchange, deadline: float
    ) -> tuple[str, bytes, BinaryIO] | None:
        with self._changed:
            while not exchange.replies and not exchange.failure:
                hope = max(map(self._hope_until, exchange.unanswered), default=0.0)
                remaining = min(deadline, hope) - time.monotonic()
                if not exchange.unanswered or remaining <= 0:
                    return None
                self._changed.wait(min(remaining, LONGEST_WAIT_SECONDS))
            if exchange.failure:
                raise exchange.failure
            return exchange.replies.popleft()

    def _hope_until(self, site: str) -> float:
        if site in self._streams:
            return float("inf")
        return self._lost_at.get(site, self._started) + self._grace
