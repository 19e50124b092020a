"""What can go wrong in a masked sum."""

from collections.abc import Iterator
from contextlib import contextmanager

from cryptography.exceptions import InvalidSignature


class SecureAggError(Exception):
    """The base of this package's errors. Raised as it is for a mistake of the caller's."""


class PeerError(SecureAggError):
    """The other party sent something that the protocol does not allow."""


class Aborted(SecureAggError):
    """This sum cannot be finished. A new attempt needs new keys and new inputs."""


class NotFinite(SecureAggError):
    """A value to encode is NaN or infinite."""


@contextmanager
def signature_or(refusal: str) -> Iterator[None]:
    """Around the check of a peer's signature."""
    try:
        yield
    except InvalidSignature:
        raise PeerError(refusal) from None
