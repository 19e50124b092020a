"""Errors of identities, rosters and connections."""


class ProtocolError(Exception):
    """A bad key, roster or connection. The text names the cause and the remedy."""


class Refused(ProtocolError):
    """The other side will not work with us, and trying again would change nothing."""


class Unreachable(ProtocolError):
    """The coordinator could not be reached in the time allowed."""


class Occupied(ProtocolError):
    """Another process holds this site's place, for as long as its stream lives."""


class Interrupted(Exception):
    """Another thread has called off the coordinator's wait."""
