"""`veilfed explain`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.terminal import check_plot_file, console, text, write_plot
from veilfed.errors import VeilfedError


def explain(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="The run of an additive model.")],
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Records, to explain one prediction.")
    ] = None,
    row: Annotated[
        int | None, typer.Option(min=1, help="Which record of the file; the first by default.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it, as .svg, .pdf or .png.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every value as JSON.")] = False,
) -> None:
    """Show what an additive model makes of each column, or the reasons for one prediction."""
    if row and file is None:
        raise VeilfedError("--row chooses a record of a file. Name the file after the run.")
    check_plot_file(plot)

    from veilfed.reports import explanation

    found = explanation.explain(run, file, row or 1)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        console.print(text(found))
    write_plot(found, plot)
