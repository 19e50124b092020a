"""A site's end: dial out, answer requests, and outlive any one connection."""

import io
import logging
import math
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc

from protocol import frames
from protocol.dialing import Dialer, raise_if_refused
from protocol.errors import Refused, Unreachable
from protocol.link import Packet
from protocol.settings import CLOSING_SECONDS, LONGEST_WAIT_SECONDS
from protocol.transport_pb2 import Frame

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5.0
# A coordinator that starts between a failed call and its diagnosis looks like one that refuses us.
SAME_DIAGNOSES_TO_GIVE_UP = 3
MAX_GOODBYE_LENGTH = 1000

log = logging.getLogger(__name__)


@dataclass
class _Call:
    wanted: bytes | None = None  # the request whose reply the coordinator waits for
    welcomed: bool = False
    over: bool = False


class Client:
    """The caller's thread works on requests while another keeps the connection up."""

    def __init__(self, dialer: Dialer, patience: Callable[[], float] = lambda: math.inf) -> None:
        """It raises Unreachable after `patience()` seconds without a connection."""
        self._patience = patience
        self.connected = False
        self._dialer = dialer
        self._process = secrets.token_bytes(16)
        self._changed = threading.Condition()
        self._holding = b""
        self._request: tuple[bytes, Packet] | None = None
        self._reply: tuple[bytes, Packet] | None = None
        self._call: grpc.Call | None = None
        self._ever_connected = False
        self._over = False
        self._goodbye: str | None = None
        self._failure: Exception | None = None

    def serve(self, handle: Callable[[Packet], Packet]) -> str | None:
        """Answer each request once. Return the coordinator's goodbye, or None after `stop`.

        A reply's payload must stay unchanged until the next request, as it may be sent again.
        """
        dialing = threading.Thread(target=self._stay_connected, daemon=True)
        dialing.start()
        try:
            while request := self._next_request():
                reply = handle(request[1])
                frames.check_packet(reply, self._dialer.settings.payload_limit)
                with self._changed:
                    self._reply = request[0], reply
                    self._changed.notify_all()
                del request, reply
        finally:
            self.stop()
            dialing.join(CLOSING_SECONDS)
        if self._failure:
            raise self._failure
        return self._goodbye

    def stop(self) -> None:
        """Make `serve` return once the request in hand is done. Safe from any thread."""
        with self._changed:
            self._over = True
            self._changed.notify_all()
            call = self._call
        if call:
            call.cancel()

    def _next_request(self) -> tuple[bytes, Packet] | None:
        with self._changed:
            while not self._over and not self._request:
                self._changed.wait(LONGEST_WAIT_SECONDS)
            request, self._request, self._reply = self._request, None, None
            return None if self._over else request

    def _stay_connected(self) -> None:
        pause, last, repeats = FIRST_PAUSE_SECONDS, None, 0
        lost_at = since = time.monotonic()
        try:
            while not self._over:
                call = _Call()
                error = self._run(call)
                if self._over or self._goodbye is not None:
                    return
                if call.welcomed:
                    log.warning("connection lost")
                    pause, last, lost_at = FIRST_PAUSE_SECONDS, None, time.monotonic()
                elif error:
                    diagnosis = self._dialer.explain(error)
                    repeats = repeats + 1 if diagnosis == last else 1
                    last, since = diagnosis, since if repeats > 1 else time.monotonic()
                    # Once in a run, a site stays: whatever is in the way now may pass.
                    hopeless = diagnosis.lasting and not self._ever_connected
                    hopeless &= time.monotonic() - since >= diagnosis.passes_within
                    if hopeless and repeats >= SAME_DIAGNOSES_TO_GIVE_UP:
                        raise Refused(diagnosis.cause)
                    if time.monotonic() - lost_at >= self._patience():
                        raise Unreachable(
                            f"No connection for {self._patience():g} seconds. {diagnosis.cause}"
                        )
                    if repeats == (2 if diagnosis.lasting else 1):
                        log.warning("cannot connect yet", extra={"cause": diagnosis.cause})
                with self._changed:
                    self._changed.wait_for(lambda: self._over, pause * random.uniform(0.5, 1))
                pause = min(1.5 * pause, LONGEST_PAUSE_SECONDS)
        except Exception as failure:
            if not self._over:
                self._failure = failure
        finally:
            self.stop()

    def _run(self, call: _Call) -> grpc.RpcError | None:
        hello = self._dialer.settings.hello(process=self._process, holding=self._holding)
        try:
            with self._dialer.line() as channel:
                with self._changed:
                    if self._over:
                        return None
                    self._call = incoming = self._dialer.call(channel, hello, self._outgoing(call))
                try:
                    self._read(call, incoming)
                finally:
                    incoming.cancel()
        except frames.Cut:
            pass
        except grpc.RpcError as error:
            raise_if_refused(error)
            return error
        finally:
            with self._changed:
                call.over, self.connected = True, False
                self._changed.notify_all()
        return None

    def _read(self, call: _Call, incoming: Iterator[Frame]) -> None:
        for frame in incoming:
            if frame.HasField("welcome"):
                call.welcomed = self.connected = self._ever_connected = True
                log.info("connected", extra={"coordinator": str(self._dialer.address)})
            elif frame.HasField("goodbye"):
                self._goodbye = frame.goodbye.reason[:MAX_GOODBYE_LENGTH]
                return
            elif frame.HasField("resend"):
                with self._changed:
                    call.wanted = frame.resend
                    self._changed.notify_all()
            else:
                self._read_request(call, frame, incoming)

    def _read_request(self, call: _Call, first: Frame, incoming: Iterator[Frame]) -> None:
        start = frames.start_of(first, self._dialer.settings.payload_limit)
        payload = io.BytesIO()
        frames.read_payload(start, incoming, payload.write)
        with self._changed:
            if start.id != self._holding:
                self._holding = start.id
                self._request = start.id, Packet(start.header, payload.getvalue())
            call.wanted = start.id
            self._changed.notify_all()

    def _outgoing(self, call: _Call) -> Iterator[Frame]:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: call.over or (self._reply and self._reply[0] == call.wanted)
                )
                if call.over or not self._reply:
                    return
                reply, call.wanted = frames.split(*self._reply), None
            yield from reply
