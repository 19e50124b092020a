"""What can go wrong in a masked sum."""


class SecureAggError(Exception):
    """The base of this package's errors. Raised as it is for a mistake of the caller's."""


class PeerError(SecureAggError):
    """The other party sent something that the protocol does not allow."""


class Aborted(SecureAggError):
    """This sum cannot be finished. A new attempt needs new keys and new inputs."""


class NotFinite(SecureAggError):
    """A value to encode is NaN or infinite."""
