"""The steps of a round. Each protection lists those that it takes, in their one legal order."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from protocol import rounds_pb2 as wire
from protocol.link import Packet

Payload = bytes | memoryview
# Returns None where a simulated site does not answer.
Handler = Callable[[Packet], Packet | None]


class Step(Enum):
    """What the coordinator asks and what the site answers, by their names in `rounds.proto`."""

    # These need no state, so they can ride on the attempt before.
    KEYS = "open", "keys"
    NOTE = "open", "note"
    SHARES = "key_list", "shares"
    # From here on an attempt is bound to one state.
    VECTOR = "announce", "upload"
    CONFIRMATION = "survivors", "confirmation"
    REVEAL = "confirmations", "reveal"
    SNAPSHOT = "apply", "snapshot"
    # Outside any attempt.
    SHARED_KEY = "make_key", "shared_key"
    TRAIN = "train", "trained"
    CATCH_UP = "catch_up", "caught_up"
    FINISH = "finish", "closed"

    def __init__(self, request: str, reply: str) -> None:
        self.request, self.reply = request, reply


class Message(NamedTuple):
    """One step's request or reply."""

    content: Any
    payload: Payload = b""


def answer_both(handle: Handler, packet: Packet) -> Packet | None:
    """Answer a request, and then the one that rides on it, as if they had come in turn."""
    reply = handle(packet)
    try:
        ahead = wire.Request.FromString(packet.header).ahead
    except DecodeError:
        return reply
    if not ahead or (second := handle(Packet(ahead))) is None:
        return reply
    first = Packet(b"") if reply is None else reply
    return Packet(first.header + wire.Reply(ahead=second.header).SerializeToString(), first.payload)
