"""`veilfed dataset`: what a site offers to its federation."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from veilfed.cli.service import By, HomeOption, Reason
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError

SQL_VARIABLE = "VEILFED_SQL"

Name = Annotated[str, typer.Argument(help="The name that all sites give this data set.")]


def add(
    name: Name,
    size: Annotated[
        int, typer.Option(metavar="N", help="Its records or persons, as a round figure.")
    ],
    file: Annotated[
        Path | None, typer.Option(help="A table, a mapping, an .npz file or a folder of images.")
    ] = None,
    sql: Annotated[
        str | None, typer.Option(metavar="URL", help=f"A database. Or set {SQL_VARIABLE}.")
    ] = None,
    query: Annotated[str | None, typer.Option(metavar="TEXT", help="Its SELECT.")] = None,
    id_column: Annotated[
        str | None, typer.Option("--id", metavar="COLUMN", help="Protect persons, named by this.")
    ] = None,
    rows: Annotated[
        int | None, typer.Option(metavar="N", help="With --id: the most rows. By default 16 each.")
    ] = None,
    test_share: Annotated[
        float, typer.Option(metavar="SHARE", help="With --id: keep this much from all training.")
    ] = 0.0,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B", help="The columns on offer. By default, all.")
    ] = None,
    codes: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=A,B", help="Publish a column's codes, and hold runs to them."),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Charge one declared group of people.")
    ] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark.")] = None,
    id_matching: Annotated[
        str, typer.Option(help="exact, or loose to ignore case and leading zeros.")
    ] = "exact",
    shape: Annotated[
        str | None, typer.Option(metavar="C,H,W", help="What images are resized to.")
    ] = None,
    window: Annotated[
        str | None, typer.Option(metavar="BLACK,WHITE", help="The scale of deep images.")
    ] = None,
    refresh_hours: Annotated[
        float, typer.Option(metavar="HOURS", help="Read it again this often, or when it changes.")
    ] = 24,
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Read the source, keep a snapshot, and publish its name, declared size and columns."""
    from veilfed.deployment.standing.data_sets import add_dataset

    declared = {}
    for column, equals, values in (each.partition("=") for each in codes or ()):
        if not equals:
            raise VeilfedError(f"--codes {column!r} is not of the form COLUMN=A,B.")
        declared[column.strip()] = _split(values)
    reading: dict[str, Any] = {"shape": _split(shape) or None, "window": _split(window) or None}
    remarks = add_dataset(
        name,
        size=size,
        file=file,
        sql=sql or (os.environ.get(SQL_VARIABLE) if query else None),
        query=query,
        id=id_column,
        rows=rows,
        test_share=test_share,
        group=group,
        columns=_split(columns),
        codes=declared,
        decimal=decimal,
        id_matching=id_matching,
        refresh_hours=refresh_hours,
        by=by,
        home=home,
        **reading,
    )
    console.print(text("\n".join(remarks)), end="\n\n")
    show(home)


def refresh(name: Name, home: HomeOption = None) -> None:
    """Read the source again now. A running site does that by itself."""
    from veilfed.deployment.standing.data_sets import refresh_dataset

    console.print(text("\n".join(refresh_dataset(name, home=home))))


def remove(name: Name, reason: Reason, by: By = None, home: HomeOption = None) -> None:
    """Stop offering a data set. Its snapshot is deleted, and its rules end."""
    from veilfed.deployment.standing.data_sets import remove_dataset

    remove_dataset(name, reason=reason, by=by, home=home)
    console.print("Removed. What its runs have spent stays on the account.")


def show(home: HomeOption = None) -> None:
    """Show what this site publishes, and when each source was last read."""
    from datetime import UTC, datetime

    from veilfed.cli.tables import print_table
    from veilfed.deployment.home import Home
    from veilfed.deployment.standing.data_sets import folder_of, last_reading
    from veilfed.reports.site_report import data_sets_table

    place = Home.at(home)
    if not (decisions := place.decisions()).data_sets:
        console.print("This site offers no data set.")
        return
    print_table(data_sets_table(decisions))
    for name, data_set in decisions.data_sets.items():
        last = last_reading(folder_of(place, data_set))
        time = f"{datetime.fromtimestamp(last['time'], UTC):%Y-%m-%d %H:%M} UTC"
        outcome = (
            f"could not be read at {time}. {last['error']}"
            if last["error"]
            else f"was read at {time}."
        )
        console.print(text(f"{name} {outcome}", "yellow" * bool(last["error"])))


def _split(values: str | None) -> list[str]:
    return [value.strip() for value in (values or "").split(",") if value.strip()]
