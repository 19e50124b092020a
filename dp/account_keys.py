"""Which key signs each line of an account.

The first line names its own key. A renewal names the next one and is signed by both, so that nobody
can put a key into an account's history, as an earlier or as a later one, without holding it.
"""

import json
from collections.abc import Callable

from cryptography.exceptions import InvalidSignature

from dp.ledger import SIGNED_PREFIX, Entry, Sign

# Takes a public key, a message and a signature, and raises `InvalidSignature` unless it holds.
VerifyWith = Callable[[bytes, bytes, bytes], None]


def handover(old_key: bytes, old_sign: Sign, key: bytes, head: str) -> dict[str, str]:
    """The fields of a renewal that follows the line with the hash `head`."""
    countersignature = old_sign(_statement(head, key)).hex()
    return {"key": key.hex(), "old_key": old_key.hex(), "countersignature": countersignature}


class KeyChain:
    """A verifier for one account's lines, to be asked once for each and in order."""

    def __init__(self, verify: VerifyWith) -> None:
        self._verify = verify
        self.key: bytes | None = None

    def __call__(self, message: bytes, signature: bytes) -> None:
        try:
            key = self._signer(json.loads(message.removeprefix(SIGNED_PREFIX)))
            self._verify(key, message, signature)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InvalidSignature from None
        self.key = key

    def _signer(self, entry: Entry) -> bytes:
        if (entry["kind"] == "open") != (self.key is None):
            raise InvalidSignature
        if self.key and entry["kind"] != "key":
            return self.key
        key = bytes.fromhex(entry["key"])
        if self.key:
            statement = _statement(entry["previous"], key)
            self._verify(self.key, statement, bytes.fromhex(entry["countersignature"]))
            if entry["old_key"] != self.key.hex():
                raise InvalidSignature
        return key


def _statement(head: str, key: bytes) -> bytes:
    return f"veilfed key renewal\n{head}\n{key.hex()}".encode()
