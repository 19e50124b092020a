"""`veilfed roster`, `approve`, `coordinator` and `site`: the steps of one run."""

from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.options import PlanFile
from veilfed.cli.service import (
    EXIT_ENDED_EARLY,
    By,
    HomeOption,
    ProxyOption,
    RosterFile,
    as_service,
)
from veilfed.cli.terminal import console, show_summary, text
from veilfed.errors import VeilfedError
from veilfed.text import printable


def roster(
    plan: PlanFile,
    sites: Annotated[
        list[str],
        typer.Argument(metavar="CARD=SIZE...", help="Each site's card and the size it declared."),
    ],
    coordinator: Annotated[Path, typer.Option(metavar="CARD", help="The coordinator's card.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")] = Path("roster.json"),
) -> None:
    """List the parties of one run, and show the digest that sites will approve."""
    from veilfed.deployment.rosters import make_roster, read_roster, spoken

    sizes: dict[Path | str, int] = {}
    for site in sites:
        card, _, size = site.rpartition("=")
        if not card or not size.isdecimal() or len(size) > 20:
            raise VeilfedError(f"{site!r} is not of the form CARD=SIZE, like north.json=1200.")
        if card in sizes:
            raise VeilfedError(f"{card} is listed twice. List each site once.")
        sizes[card] = int(size)
    digest = make_roster(plan, coordinator=coordinator, sites=sizes, out=out)
    written = read_roster(out)
    console.print(f"Coordinator: {written.coordinator.name}")
    for name, declared in written.sizes.items():
        console.print(f"Site: {name}, declared size {declared:,}")
    console.print(text(f"Send {plan}, the files that it names and {out} to every site."))
    console.print(text(f"Digest: {spoken(digest)}", "bold"))


def approve(
    plan: PlanFile,
    roster: RosterFile,
    purpose: Annotated[str, typer.Option(help="What the model is for. It goes on the ledger.")],
    by: By = None,
    digest: Annotated[
        str | None, typer.Option(help="Approve without asking, if the files have this digest.")
    ] = None,
    group: Annotated[
        str | None, typer.Option(help="Charge one declared group of people, not all.")
    ] = None,
    home: HomeOption = None,
) -> None:
    """Show what a run means for this site, and reserve its cost."""
    from veilfed.agreement.agreement import plan_digest
    from veilfed.cli.tables import print_description
    from veilfed.deployment.approval import Review
    from veilfed.deployment.home import checked_note
    from veilfed.deployment.rosters import spoken
    from veilfed.reports.description import describe

    checked_note("--purpose", purpose)
    review = Review(plan, roster, by=by, group=group, home=home)
    print_description(describe(review.run_terms, [review.terms]))
    console.print(text(review.budget_in_words()))
    console.print(f"Plan, as on a statement: {plan_digest(review.agreement)}", end="\n\n")
    console.print(text(f"Digest: {spoken(review.agreement.digest)}", "bold"))
    if digest is None:
        review.check()
        console.print("Compare it by phone with the organiser and with the other sites.")
        if not typer.confirm("Is theirs the same, and do you approve this run?"):
            review.refuse("Declined when asked.")
            raise VeilfedError("The run is not approved. The refusal is on record.")
    review.approve(review.agreement.digest if digest is None else digest, purpose)
    console.print("Approved. Join with `veilfed site`.")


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
        from veilfed.data.inspection import WARNING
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
                on_column=lambda line: console.print(
                    text(f"   {printable(line)}", "yellow" * (WARNING in line))
                ),
            )
            return
        end = run_site(plan, roster, data=data, connect=connect, proxy=proxy, wait=wait, home=home)
    console.print(text(f"The run {end['state']}, after {end['round']} of {end['rounds']} rounds."))
    console.print(text(f"The result and this site's ledger are in {end['folder']}"))
    for name, own in end["sites"].items():
        if "notice" in own:
            console.print(text(f"{name}: {own['notice']}", "yellow"))
    if "unshareable_model" in end:
        console.print(text(f"Its personal model, not for sharing: {end['unshareable_model']}"))
    if end["state"] != "finished":
        raise typer.Exit(EXIT_ENDED_EARLY)
