"""The steps of a round. Each protection lists those that it takes, in their one legal order."""

from enum import Enum
from typing import Any, NamedTuple

Payload = bytes | memoryview


class Step(Enum):
    """What the coordinator asks and what the site answers, by their names in `rounds.proto`."""

    KEYS = "announce", "keys"
    SHARES = "key_list", "shares"
    MASKED_VECTOR = "inbox", "upload"
    CONFIRMATION = "survivors", "confirmation"
    REVEAL = "confirmations", "reveal"
    SNAPSHOT = "apply", "snapshot"
    NOTE = "announce", "note"
    PLAIN_VECTOR = "notes", "upload"
    # Before the first round, and after the last.
    SHARED_KEY = "make_key", "shared_key"
    FINISH = "finish", "closed"

    def __init__(self, request: str, reply: str) -> None:
        self.request, self.reply = request, reply


class Message(NamedTuple):
    """One step's request or reply."""

    content: Any
    payload: Payload = b""
