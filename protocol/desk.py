"""Single questions to a standing coordinator, beside the streams of its runs."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Self

import grpc

from protocol import frames
from protocol.calls import Method, certificate_of
from protocol.dialing import Dialer
from protocol.errors import Refused, Unreachable
from protocol.link import Packet
from protocol.settings import DESK_METHOD, SERVICE
from protocol.transport_pb2 import Frame

# A file is sent whole, in one packet.
MAX_PAYLOAD_BYTES = 2 * 1024**3
ANSWER_SECONDS = 60.0

Member = tuple[str, str]  # a role and a name
# The last argument takes a function, and calls it when the caller has gone or has its answer.
Answerer = Callable[[Member, Packet, Callable[[Callable[[], None]], object]], Packet]


def desk_method(members: Mapping[bytes, Member], answer: Answerer) -> Method:
    """`members` are by certificate."""

    def method(incoming: Iterator[Frame], context: grpc.ServicerContext) -> Iterator[Frame]:
        def on_end(callback: Callable[[], None]) -> None:
            if not context.add_callback(callback):
                callback()

        try:
            member, question = members[certificate_of(context)], _read_packet(incoming)
        except frames.BadFrame as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except (frames.Cut, grpc.RpcError):
            return
        yield from frames.split(b"", answer(member, question, on_end))

    return method


class Desk:
    """The caller's end. `dialer` opens a run's stream on the same connection."""

    def __init__(self, dialer: Dialer) -> None:
        self._channel = dialer.channel()
        self.dialer = replace(dialer, shared=self._channel)
        self._ask = self._channel.stream_stream(
            f"/{SERVICE}/{DESK_METHOD}", Frame.SerializeToString, Frame.FromString
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def ask(self, question: Packet, seconds: float | None = ANSWER_SECONDS) -> Packet:
        """Raises Unreachable if trying again may help, and otherwise Refused."""
        frames.check_packet(question, MAX_PAYLOAD_BYTES)
        try:
            incoming = self._ask(frames.split(b"", question), seconds)
        except ValueError:
            raise Unreachable("This connection was closed.") from None
        try:
            return _read_packet(incoming)
        except (frames.Cut, frames.BadFrame):
            raise Unreachable("The coordinator's answer was cut short or malformed.") from None
        except grpc.RpcError as error:
            raise self._failure(error) from None
        finally:
            incoming.cancel()

    def _failure(self, error: grpc.RpcError) -> Exception:
        silent = Unreachable(f"The coordinator at {self.dialer.address} did not answer.")
        if error.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN):
            return silent
        diagnosis = self.dialer.explain(error)
        if not diagnosis.lasting:
            return Unreachable(diagnosis.cause)
        # A coordinator that has just come back looks like one that refuses us.
        return silent if self.dialer.is_healthy() else Refused(diagnosis.cause)


def _read_packet(incoming: Iterator[Frame]) -> Packet:
    if (first := next(incoming, None)) is None:
        raise frames.Cut
    start, payload = frames.start_of(first, MAX_PAYLOAD_BYTES), io.BytesIO()
    frames.read_payload(start, incoming, payload.write)
    return Packet(start.header, payload.getvalue())
