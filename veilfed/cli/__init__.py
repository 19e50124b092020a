"""The command line. Each command is a module here, and imports what it needs only when it runs."""

import importlib
import logging
import sys
from typing import Annotated

import typer

from veilfed import SOFTWARE
from veilfed.cli.process import tune_process
from veilfed.cli.terminal import errors, text
from veilfed.errors import VeilfedError, one_kind_of_error

COMMANDS = {
    "Experiment": ("demo", "init", "budget", "simulate", "sweep", "predict", "stats", "evaluate"),
    "Deploy": ("keygen", "roster", "approve", "coordinator", "site", "status"),
    "Look after a site": ("account", "withdraw", "recover"),
    "Audit": ("audit", "report", "attack"),
}


def main() -> None:
    tune_process()
    # Importing Opacus would otherwise add a handler, and each warning would show twice.
    logging.getLogger().addHandler(logging.NullHandler())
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
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_options)
    for panel, names in COMMANDS.items():
        for name in names:
            module = importlib.import_module(f"veilfed.cli.{name}")
            app.command(name, rich_help_panel=panel)(getattr(module, name))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(SOFTWARE)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train one model across institutions, with differential privacy and secure aggregation."""


def _fail(message: str) -> None:
    errors.print(text("Error: ", "bold red"), text(message), sep="")
    sys.exit(1)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(text(record.getMessage(), "yellow"))
