"""What all parties to one sum must agree on, and the statements that they sign about it."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from secure_agg.errors import PeerError, SecureAggError, signature_or
from secure_agg.fixed_point import ring_dtype
from secure_agg.messages_pb2 import Keys
from secure_agg.threshold import check_threshold

Sign = Callable[[bytes], bytes]
# Takes a site, a message and a signature, and raises `InvalidSignature` unless it holds.
Verify = Callable[[str, bytes, bytes], None]

KEY_BYTES = 32
MAX_NOTE_BYTES = 4096


def digest(label: str, *parts: bytes) -> bytes:
    """SHA-256 of length-prefixed parts, so that no two statements share an encoding."""
    framed = (b"veilfed masked sum 1", label.encode(), *parts)
    return hashlib.sha256(b"".join([len(p).to_bytes(4, "big") + p for p in framed])).digest()


@dataclass(frozen=True)
class Session:
    """One attempt at one sum. Parties whose sessions differ in anything refuse each other's keys.

    `binding` is the caller's digest of everything else that must match, such as the round and the
    model. A site must never enter the same session twice.
    """

    binding: bytes
    cohort: tuple[str, ...]
    threshold: int
    colluders: int
    size: int
    ring: DTypeLike = np.uint32

    def __post_init__(self) -> None:
        if len(set(self.cohort)) != len(self.cohort):
            raise SecureAggError("The cohort names a site twice.")
        check_threshold(len(self.cohort), self.threshold, self.colluders)
        if self.size < 1:
            raise SecureAggError(f"A sum needs at least one value, not {self.size}.")
        ring_dtype(self.ring)

    @cached_property
    def dtype(self) -> np.dtype:
        return ring_dtype(self.ring)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.cohort)}

    @cached_property
    def id(self) -> bytes:
        numbers = f"{self.threshold} {self.colluders} {self.size} {self.dtype.itemsize}"
        return digest("session", self.binding, numbers.encode(), *map(str.encode, self.cohort))

    def in_order(self, names: Collection[str]) -> list[str]:
        return [name for name in self.cohort if name in names]

    def check_vector(self, vector: np.ndarray) -> None:
        if vector.dtype != self.dtype or vector.shape != (self.size,):
            raise SecureAggError(
                f"This sum takes {self.size} values of {self.dtype}, "
                f"not an array of {vector.dtype} with shape {vector.shape}."
            )

    def keys_statement(self, site: str, keys: Keys) -> bytes:
        fields = keys.mask_key, keys.box_key, keys.seed_digest, keys.note
        return digest("keys", self.id, site.encode(), *fields)

    def check_keys(self, site: str, keys: Keys, verify: Verify) -> bytes:
        """Return the statement that `site` signed about these keys, or raise."""
        lengths = {len(keys.mask_key), len(keys.box_key), len(keys.seed_digest)}
        if lengths != {KEY_BYTES} or len(keys.note) > MAX_NOTE_BYTES:
            raise PeerError(f"The keys of {site} have the wrong length.")
        statement = self.keys_statement(site, keys)
        with signature_or(
            f"The keys of {site} are not signed for this sum: they were replaced, or "
            "that site was shown another round, model, cohort or threshold."
        ):
            verify(site, statement, keys.signature)
        return statement

    def transcript(self, statements: Mapping[str, bytes]) -> bytes:
        """A digest of the whole key list. Every later key and signature depends on it."""
        return digest("key list", *(statements[name] for name in self.in_order(statements)))


def survivors_statement(transcript: bytes, names: Iterable[str]) -> bytes:
    return digest("survivors", transcript, *map(str.encode, names))


def seed_digest(seed: bytes) -> bytes:
    return digest("seed", seed)
