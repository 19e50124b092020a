"""The error that users see."""


class VeilfedError(Exception):
    """Bad input, or a run that cannot go on. The text names the cause, the place and the remedy."""
