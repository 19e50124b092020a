"""A packet as a row of small frames, since a protobuf message cannot pass 2 GiB."""

from collections.abc import Callable, Iterator

from protocol.errors import ProtocolError
from protocol.link import Packet
from protocol.transport_pb2 import Frame, Start

CHUNK_BYTES = 256 * 1024
MAX_HEADER_BYTES = 16 * 1024 * 1024
MAX_PAYLOAD_BYTES = 64 * 1024**3
MAX_FRAME_BYTES = MAX_HEADER_BYTES + CHUNK_BYTES + 1024


class BadFrame(ProtocolError):
    """The peer broke the framing rules."""


class Cut(Exception):
    """The stream ended in the middle of a packet."""


def check_size(header_size: int, payload_size: int, payload_limit: int) -> None:
    for part, size, limit in (
        ("header", header_size, MAX_HEADER_BYTES),
        ("payload", payload_size, min(payload_limit, MAX_PAYLOAD_BYTES)),
    ):
        if size > limit:
            raise BadFrame(f"A {part} of {size:,} bytes is over the limit of {limit:,}.")


def check_packet(packet: Packet, payload_limit: int) -> None:
    check_size(len(packet.header), len(packet) - len(packet.header), payload_limit)


def split(identifier: bytes, packet: Packet) -> Iterator[Frame]:
    payload = memoryview(packet.payload).cast("B")
    yield Frame(
        start=Start(
            id=identifier,
            header=packet.header,
            payload_size=len(payload),
            first_chunk=bytes(payload[:CHUNK_BYTES]),
        )
    )
    for offset in range(CHUNK_BYTES, len(payload), CHUNK_BYTES):
        yield Frame(chunk=bytes(payload[offset : offset + CHUNK_BYTES]))


def start_of(frame: Frame, payload_limit: int) -> Start:
    """Check a packet's first frame, before anything is set aside for the rest."""
    if not frame.HasField("start"):
        raise BadFrame(f"Expected the start of a packet, got {frame.WhichOneof('kind')}.")
    check_size(len(frame.start.header), frame.start.payload_size, payload_limit)
    return frame.start


def read_payload(start: Start, frames: Iterator[Frame], write: Callable[[bytes], object]) -> None:
    """Pass on exactly the announced number of bytes, or raise."""
    missing = start.payload_size
    chunk = start.first_chunk
    while True:
        if len(chunk) != min(missing, CHUNK_BYTES):
            raise BadFrame(f"Expected {min(missing, CHUNK_BYTES):,} bytes, got {len(chunk):,}.")
        write(chunk)
        missing -= len(chunk)
        if not missing:
            return
        frame = next(frames, None)
        if frame is None:
            raise Cut
        chunk = frame.chunk
