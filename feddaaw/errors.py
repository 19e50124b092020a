"""The one error that this package raises."""


class FeddaawError(ValueError):
    """A signal, a standing or a request that makes no sense."""
