"""Which key signs each line of an account.

The first line names its own key. A renewal names the next one and is signed by both, so that nobody
can put a key into an account's history, as an earlier or as a later one, without holding it.
"""

import json
from collections.abc import Callable

from dp.ledger import SIGNED_PREFIX, Entry, Sign

# Takes a public key, a message and a signature.
VerifyWith = Callable[[bytes, bytes, bytes], bool]


def handover(old_key: bytes, old_sign: Sign, key: bytes, head: str) -> dict[str, str]:
    """The fields of a renewal that follows the line with the hash `head`."""
    countersignature = old_sign(_statement(head, key)).hex()
    return {"key": key.hex(), "old_key": old_key.hex(), "countersignature": countersignature}


class KeyChain:
    """A verifier for one account's lines, to be asked once for each and in order."""

    def __init__(self, verify: VerifyWith) -> None:
        self._verify = verify
        self.key: bytes | None = None

    def __call__(self, message: bytes, signature: bytes) -> bool:
        try:
            key = self._signer(json.loads(message.removeprefix(SIGNED_PREFIX)))
            if key is None or not self._verify(key, message, signature):
                return False
        except (ValueError, TypeError, KeyError, RecursionError):
            return False
        self.key = key
        return True

    def _signer(self, entry: Entry) -> bytes | None:
        if (entry["kind"] == "open") != (self.key is None):
            return None
        if entry["kind"] not in ("open", "key"):
            return self.key
        key = bytes.fromhex(entry["key"])
        if self.key is None:
            return key
        statement = _statement(entry["previous"], key)
        agreed = self._verify(self.key, statement, bytes.fromhex(entry["countersignature"]))
        return key if agreed and entry["old_key"] == self.key.hex() else None


def _statement(head: str, key: bytes) -> bytes:
    return f"veilfed key renewal\n{head}\n{key.hex()}".encode()
