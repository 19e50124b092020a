"""The error that users see."""

from collections.abc import Iterator
from contextlib import contextmanager

from dp.errors import DpError
from feddaaw.errors import FeddaawError
from protocol.errors import ProtocolError
from secure_agg.errors import SecureAggError


class VeilfedError(Exception):
    """Bad input, or a run that cannot go on. The text names the cause, the place and the remedy."""


@contextmanager
def one_kind_of_error() -> Iterator[None]:
    """Each pillar has errors of its own. Users of the application need to know only one."""
    try:
        yield
    except (DpError, FeddaawError, ProtocolError, SecureAggError) as error:
        raise VeilfedError(str(error)) from error
    except OSError as error:
        named = error.filename and error.strerror
        raise VeilfedError(
            f"{error.filename}: {error.strerror}." if named else str(error)
        ) from error
