"""`veilfed report`."""

import typer

from veilfed.cli.audit import CoordinatorFolder, Folder, Opacus, RosterDigest
from veilfed.cli.terminal import console, text


def report(
    folder: Folder,
    roster_digest: RosterDigest = None,
    coordinator: CoordinatorFolder = None,
    opacus: Opacus = False,
) -> None:
    """Audit a run and write DIR/report.html. Exits 1 if the audit finds a problem."""
    from veilfed.audit.pages import REPORT_FILE, write_report
    from veilfed.cli.audit_tables import print_problems, print_verdict

    result = write_report(folder, roster_digest, coordinator, opacus)
    print_verdict(result)
    console.print(text(f"Wrote {folder / REPORT_FILE}"))
    if result.problems:
        print_problems(result)
        raise typer.Exit(1)
