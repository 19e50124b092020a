"""`veilfed audit` and `report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.terminal import check_new, console, text, write_or_print
from veilfed.errors import VeilfedError

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a site's home.")]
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
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file for that JSON or CSV.")
    ] = None,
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
    from veilfed.audit import verification
    from veilfed.cli.tables import print_audit, print_problems
    from veilfed.reports import exports

    if (as_json and as_csv) or (out and not (as_json or as_csv)):
        raise VeilfedError("Choose one of --json and --csv.")
    check_new(out, "audit")
    result = verification.audit_folder(folder, roster_digest, coordinator, opacus)
    if as_json:
        write_or_print(json.dumps(exports.to_dict(result), indent=2) + "\n", out)
    elif as_csv:
        write_or_print(exports.to_csv(result), out)
    else:
        print_audit(result, every_round)
    if not result.ok:
        said_already = console.is_terminal and not (as_json or as_csv)
        if result.verdict == "failed" or not said_already:
            print_problems(result)
        raise typer.Exit(1)


def report(
    folder: Folder,
    roster_digest: RosterDigest = None,
    coordinator: CoordinatorFolder = None,
    opacus: Opacus = False,
) -> None:
    """Audit a run, or a site's whole home, and write DIR/report.html.

    Exits 1 if the audit finds a problem."""
    from veilfed.cli.tables import print_problems, print_verdict
    from veilfed.reports.pages import REPORT_FILE, write_report

    result = write_report(folder, roster_digest, coordinator, opacus)
    print_verdict(result)
    console.print(text(f"Wrote {folder / REPORT_FILE}"))
    if result.problems:
        print_problems(result)
        raise typer.Exit(1)
