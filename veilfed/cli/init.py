"""veilfed init"""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer


def init(
    sample: Annotated[Path, typer.Option("--from", help="A public or synthetic table.")],
    label: Annotated[str, typer.Option(help="The column to predict.")],
    kind: Annotated[
        Literal["classification", "regression"] | None,
        typer.Option(help="By default, what the label's values suggest."),
    ] = None,
    header: Annotated[
        str | None,
        typer.Option(help="For a file with no header: all its column names, as a,b,c."),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None,
        typer.Option(help="The decimal mark (task.decimal), where the file leaves it unclear."),
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="A workbook's sheet (task.sheet).")] = None,
    separator: Annotated[
        str | None, typer.Option(help="What stands between cells (task.separator), if in doubt.")
    ] = None,
) -> None:
    """Draft a plan on standard output from a public sample."""
    from veilfed.data.draft import draft_plan

    names = [name.strip() for name in header.split(",")] if header else None
    # As bytes: a plan is UTF-8, whatever the terminal's encoding.
    draft = draft_plan(sample, label, kind, names, decimal, sheet, separator)
    sys.stdout.buffer.write(draft.encode())
