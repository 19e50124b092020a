"""`veilfed coordinator`."""

from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.deploying import EXIT_ENDED_EARLY, HomeOption, RosterFile, as_service
from veilfed.cli.options import PlanFile
from veilfed.cli.progress import show_summary


def coordinator(
    plan: PlanFile,
    roster: RosterFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run's folder: new, or to resume.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen, such as 0.0.0.0:8443.")
    ],
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Public records to score the model on.")
    ] = None,
    deadline: Annotated[
        float, typer.Option(metavar="SECONDS", help="For a site's answer, training included.")
    ] = 3600,
    gather: Annotated[
        float, typer.Option(metavar="SECONDS", help="For absent sites, at the start and the end.")
    ] = 600,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="Stop after this long with too few sites.")
    ] = 86_400,
    end_now: Annotated[
        bool, typer.Option("--end-now", help="Run no more rounds, and hand out the model as it is.")
    ] = False,
    home: HomeOption = None,
) -> None:
    """Run the rounds of a deployment. Started again, it resumes."""
    with as_service():
        from veilfed.deployment.coordinator_process import run_coordinator

        summary = run_coordinator(
            plan,
            roster,
            out=out,
            listen=listen,
            test=test,
            deadline=deadline,
            gather=gather,
            wait=wait,
            end_now=end_now,
            home=home,
        )
    show_summary(summary, out)
    if summary["status"] != "finished":
        raise typer.Exit(EXIT_ENDED_EARLY)
