"""The command line. Each command imports what it needs only when it runs."""

import atexit
import ctypes
import gc
import io
import logging
import platform
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from veilfed import SOFTWARE
from veilfed.cli import (
    account,
    analyst,
    attack,
    audit,
    datasets,
    demo,
    deploy,
    evaluation,
    experiment,
    explain,
    standing,
    status,
    studies,
)
from veilfed.cli.terminal import errors, text
from veilfed.errors import VeilfedError, one_kind_of_error

SITE = "Look after a site"
COMMANDS = {
    "Experiment": (
        demo.demo,
        experiment.init,
        experiment.budget,
        experiment.simulate,
        experiment.sweep,
        experiment.predict,
        explain.explain,
    ),
    "Study": (studies.stats, evaluation.evaluate, studies.study),
    "Deploy": (
        account.keygen,
        deploy.roster,
        deploy.approve,
        deploy.coordinator,
        deploy.site,
        status.status,
    ),
    "Ask a federation": (
        analyst.sites,
        analyst.submit,
        analyst.runs,
        analyst.fetch,
        analyst.cancel,
    ),
    SITE: (
        standing.join,
        standing.allow,
        standing.rules,
        standing.refuse,
        standing.install,
        account.account,
        account.withdraw,
        account.recover,
    ),
    "Audit": (audit.audit, audit.report, attack.attack),
}


def main() -> None:
    _tune_process()
    _allow_any_text()
    warnings = _Warnings(logging.WARNING)
    logging.getLogger("veilfed").addHandler(warnings)
    try:
        with one_kind_of_error():
            _application()(prog_name="veilfed")
    except VeilfedError as error:
        _fail(str(error))
    except MemoryError:
        _fail("There is not enough memory for this model or data.")
    finally:
        logging.getLogger("veilfed").removeHandler(warnings)


def _application() -> typer.Typer:
    app = typer.Typer(
        cls=_Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )
    app.callback()(_options)
    for panel, commands in COMMANDS.items():
        for command in commands:
            app.command(cls=_Command, rich_help_panel=panel)(command)
    app.command("console", cls=_Command, rich_help_panel=SITE)(standing.serve_console)
    dataset = typer.Typer(cls=_Group, no_args_is_help=True)
    for action in (datasets.add, datasets.refresh, datasets.remove):
        dataset.command(cls=_Command)(action)
    dataset.command("list", cls=_Command)(datasets.show)
    about = "Offer this site's records under a name."
    app.add_typer(dataset, name="dataset", help=about, rich_help_panel=SITE)
    return app


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    """Typer would show `--help <bool>`, as if a flag took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


def _allow_any_text() -> None:
    """Windows gives redirected output a code page, which lacks most of the world's letters."""
    if isinstance(stream := sys.stdout, io.TextIOWrapper):
        encoding = stream.encoding if stream.isatty() else "utf-8"
        stream.reconfigure(encoding=encoding, errors="backslashreplace")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(SOFTWARE)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Ask questions and train models across institutions, without pooling their records."""


def _fail(message: str) -> None:
    errors.print(text("Error: ", "bold red"), text(message), sep="")
    sys.exit(1)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(text(record.getMessage(), "yellow"))


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _tune_process() -> None:
    """For a process that is ours alone. The Python API leaves its caller's process be."""
    # Importing torch and scipy makes a million lasting objects. The collector would walk them
    # again and again at the start, and once more at the exit.
    gc.set_threshold(30_000)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each step hands its buffers back to the kernel, and faults them in anew.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
