"""What the commands of a deployment share."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.terminal import errors, text

EXIT_ENDED_EARLY = 3

PlanAndRoster = Annotated[
    list[Path],
    typer.Argument(
        metavar="[PLAN] ROSTER", help="A standing roster, or one run's plan and roster."
    ),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The start of the run's digest.")]
Reason = Annotated[str, typer.Option(help="Why. It goes on the record.")]
Metrics = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Serve figures for Prometheus here, with no login."),
]
HomeOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="VEILFED_HOME",
        help="This party's keys, account and runs. By default, in the user's data folder.",
    ),
]
By = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who decided. By default, the login name.")
]
ProxyOption = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="VEILFED_PROXY", help="An HTTP CONNECT proxy."),
]


class _Stopped(BaseException):
    """Not an Exception, so that nothing on the way up mistakes it for a failure of its own."""


@contextmanager
def as_service(show_events: bool = True, stopped: str | None = None) -> Iterator[None]:
    """Stop cleanly on SIGTERM or Ctrl-C. All state on disk is safe to leave at any moment."""
    from veilfed.deployment.logs import events_to

    def stop(number: int, _: object) -> None:
        for each in earlier:
            signal.signal(each, signal.SIG_DFL)  # a second signal ends the process at once
        raise _Stopped(number)

    quiet_grpc()
    earlier = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)}
    for each in earlier:
        signal.signal(each, stop)
    try:
        with events_to(_EventLines() if show_events else logging.NullHandler(), show_events):
            yield
    except _Stopped as signalled:
        errors.print(
            stopped or "Stopped before the end." + " The same command resumes." * show_events
        )
        raise typer.Exit(128 + signalled.args[0]) from None
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)


def quiet_grpc() -> None:
    """Its own lines on failed handshakes name no cause; ours do. Call before importing grpc."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


class _EventLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from veilfed.deployment.logs import fields_of

        given = {key: value for key, value in fields_of(record).items() if value not in (None, "")}
        fields = "".join(f"  {key}={_short(value)}" for key, value in given.items())
        line = f"{datetime.fromtimestamp(record.created):%H:%M:%S} {record.getMessage()}{fields}"
        style = "yellow" if record.levelno > logging.INFO else "dim"
        errors.print(text(line.replace("\n", " "), style))


def _short(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}:{_short(inner)}" for key, inner in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)
