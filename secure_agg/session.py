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
    framed = (b"veilfed masked sum 2", label.encode(), *parts)
    return hashlib.sha256(b"".join([len(p).to_bytes(4, "big") + p for p in framed])).digest()


@dataclass(frozen=True)
class Session:
    """One attempt at one sum. Parties whose sessions differ in anything refuse each other's keys.

    `binding` is the caller's digest of what else must match, such as the run and the round. Keys
    and shares need no more, so they can travel before it is known what will be added.
    """

    binding: bytes
    cohort: tuple[str, ...]
    threshold: int
    colluders: int

    def __post_init__(self) -> None:
        if len(set(self.cohort)) != len(self.cohort):
            raise SecureAggError("The cohort names a site twice.")
        check_threshold(len(self.cohort), self.threshold, self.colluders)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.cohort)}

    @cached_property
    def id(self) -> bytes:
        numbers = f"{self.threshold} {self.colluders}"
        return digest("session", self.binding, numbers.encode(), *map(str.encode, self.cohort))

    def in_order(self, names: Collection[str]) -> list[str]:
        return [name for name in self.cohort if name in names]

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
            "that site was shown another round, cohort or threshold."
        ):
            verify(site, statement, keys.signature)
        return statement

    def transcript(self, statements: Mapping[str, bytes]) -> bytes:
        """A digest of the whole key list. Every later key and signature depends on it."""
        return digest("key list", *(statements[name] for name in self.in_order(statements)))


@dataclass(frozen=True)
class Summand:
    """What each site adds. Sites that differ here have masks that never cancel.

    `binding` is the caller's digest of all that the vectors follow from, such as the model.
    """

    binding: bytes
    size: int
    ring: DTypeLike = np.uint32

    def __post_init__(self) -> None:
        if self.size < 1:
            raise SecureAggError(f"A sum needs at least one value, not {self.size}.")
        ring_dtype(self.ring)

    @cached_property
    def dtype(self) -> np.dtype:
        return ring_dtype(self.ring)

    @cached_property
    def id(self) -> bytes:
        return digest("summand", self.binding, f"{self.size} {self.dtype.itemsize}".encode())

    def context(self, transcript: bytes) -> bytes:
        """Every mask and the survivor statement depend on it."""
        return digest("context", transcript, self.id)

    def check_vector(self, vector: np.ndarray) -> None:
        if vector.dtype != self.dtype or vector.shape != (self.size,):
            raise SecureAggError(
                f"This sum takes {self.size} values of {self.dtype}, "
                f"not an array of {vector.dtype} with shape {vector.shape}."
            )


def survivors_statement(context: bytes, names: Iterable[str]) -> bytes:
    return digest("survivors", context, *map(str.encode, names))


def seed_digest(seed: bytes) -> bytes:
    return digest("seed", seed)
