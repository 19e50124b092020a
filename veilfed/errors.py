"""The error that users see."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from dp.errors import DpError
from feddaaw.errors import FeddaawError
from protocol.errors import ProtocolError
from secure_agg.errors import SecureAggError

_FOLDERS = {"run", "out", "folder"}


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


def public(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the Python interface, where a data frame is easily given in a folder's place."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(signature.parameters, arguments, strict=False)) | keywords
        for name in _FOLDERS & given.keys():
            if not isinstance(given[name], str | os.PathLike | None):
                raise VeilfedError(
                    f"{function.__name__} takes a folder as {name}, and got a "
                    f"{type(given[name]).__name__}. Its arguments are: "
                    f"{', '.join(signature.parameters)}."
                )
        with one_kind_of_error():
            return function(*arguments, **keywords)

    return checked
