"""`veilfed site`."""

from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.deploying import EXIT_ENDED_EARLY, HomeOption, ProxyOption, RosterFile, as_service
from veilfed.cli.options import PlanFile
from veilfed.cli.terminal import console, text


def site(
    plan: PlanFile,
    roster: RosterFile,
    data: Annotated[Path, typer.Option(metavar="FILE", help="This site's records.")],
    connect: Annotated[str, typer.Option(metavar="HOST:PORT", help="The coordinator.")],
    check: Annotated[
        bool,
        typer.Option("--check", help="Test keys, data, model and connection, and spend nothing."),
    ] = False,
    proxy: ProxyOption = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="Give up after this long with no coordinator.")
    ] = 7 * 86_400,
    home: HomeOption = None,
) -> None:
    """Take part in an approved run. Started again, it resumes."""
    with as_service():
        from veilfed.deployment.site_process import check_site, run_site

        if check:
            check_site(
                plan,
                roster,
                data=data,
                connect=connect,
                proxy=proxy,
                home=home,
                on_pass=lambda line: console.print(text("ok ", "green"), text(line)),
            )
            return
        end = run_site(plan, roster, data=data, connect=connect, proxy=proxy, wait=wait, home=home)
    console.print(text(f"The run {end['state']}, after {end['round']} of {end['rounds']} rounds."))
    console.print(text(f"The model and this site's ledger are in {end['folder']}"))
    if "unshareable_model" in end:
        console.print(text(f"Its personal model, not for sharing: {end['unshareable_model']}"))
    if end["state"] != "finished":
        raise typer.Exit(EXIT_ENDED_EARLY)
