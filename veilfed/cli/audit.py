"""`veilfed audit`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.terminal import console
from veilfed.errors import VeilfedError

Folder = Annotated[
    Path, typer.Argument(metavar="DIR", help="A run folder: the coordinator's or a site's own.")
]
RosterDigest = Annotated[
    str | None,
    typer.Option(help="The run digest (or the roster's), from a source that you trust."),
]
CoordinatorFolder = Annotated[
    Path | None,
    typer.Option(help="With a site's own folder: the coordinator's, to compare the two."),
]
Opacus = Annotated[
    bool, typer.Option("--opacus", help="Add Opacus's accountant as a second opinion.")
]


def audit(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print each release as CSV.")] = False,
    every_round: Annotated[
        bool, typer.Option("--all", help="Show every round of a long run in the table.")
    ] = False,
    roster_digest: RosterDigest = None,
    coordinator: CoordinatorFolder = None,
    opacus: Opacus = False,
) -> None:
    """Verify the ledgers and recompute epsilon. Exits 1 unless the run is intact and closed.

    DIR may also be a site's home, to verify its lifetime account and all its runs.
    """
    from veilfed.audit import exports, verification
    from veilfed.cli.audit_tables import print_audit, print_problems

    if as_json and as_csv:
        raise VeilfedError("Choose one of --json and --csv.")
    result = verification.audit_folder(folder, roster_digest, coordinator, opacus)
    if as_json:
        sys.stdout.write(json.dumps(exports.to_dict(result), indent=2) + "\n")
    elif as_csv:
        sys.stdout.write(exports.to_csv(result))
    else:
        print_audit(result, every_round)
    if not result.ok:
        said_already = console.is_terminal and not (as_json or as_csv)
        if result.verdict == "failed" or not said_already:
            print_problems(result)
        raise typer.Exit(1)
