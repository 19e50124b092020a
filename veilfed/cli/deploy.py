"""`veilfed roster`, `approve`, `coordinator` and `site`: for one run, or for a federation."""

from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli import standing
from veilfed.cli.service import (
    EXIT_ENDED_EARLY,
    By,
    HomeOption,
    Metrics,
    PlanAndRoster,
    ProxyOption,
    as_service,
)
from veilfed.cli.terminal import console, show_summary, text
from veilfed.errors import VeilfedError
from veilfed.text import printable

_RESUMES = "Stopped. The same command resumes."


def roster(
    parties: Annotated[
        list[str],
        typer.Argument(
            metavar="CARD... | PLAN CARD=SIZE...",
            help="Each site's card. For one run alone, its plan and the sites' declared sizes.",
        ),
    ],
    coordinator: Annotated[Path, typer.Option(metavar="CARD", help="The coordinator's card.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")] = Path("roster.json"),
    analyst: Annotated[
        list[Path] | None, typer.Option(metavar="CARD", help="An analyst's card. Can be repeated.")
    ] = None,
    previous: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The federation's roster that this follows.")
    ] = None,
) -> None:
    """List the parties of a federation or of one run, and show the digest that sites compare."""
    from veilfed.deployment.rosters import make_roster, read_roster, spoken

    if analyst or previous or parties[0].lower().endswith(".json"):
        return standing.make_roster(parties, coordinator, analyst or [], out, previous)
    plan, sites = Path(parties[0]), parties[1:]
    if not sites:
        raise VeilfedError("After the plan, list each site as CARD=SIZE, like north.json=1200.")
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
    what: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN | PLAN ROSTER",
            help="An analyst's run that waits here, or one run's files.",
        ),
    ],
    purpose: Annotated[
        str | None, typer.Option(help="With a plan: what the run is for. It goes on the ledger.")
    ] = None,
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
    from veilfed.deployment.home import Home, checked_note
    from veilfed.deployment.rosters import agree, spoken
    from veilfed.reports.description import describe

    if len(what) == 1 and not Path(what[0]).is_file():
        _only_for("a plan", purpose=purpose, digest=digest, group=group)
        return standing.approve_request(what[0], by, home)
    if len(what) != 2 or purpose is None:
        raise typer.BadParameter("Give PLAN ROSTER --purpose TEXT, or a run from `veilfed runs`.")
    plan, roster = map(Path, what)
    checked_note("--purpose", purpose)
    review = Review(agree(plan, roster), Home.at(home), by, group)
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
    files: PlanAndRoster,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Its own folder: new, or to resume.")],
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
        float, typer.Option(metavar="SECONDS", help="For the other sites, once enough are there.")
    ] = 600,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="Stop after this long with too few sites.")
    ] = 86_400,
    end_now: Annotated[
        bool, typer.Option("--end-now", help="Run no more rounds, and hand out the model as it is.")
    ] = False,
    metrics: Metrics = None,
    home: HomeOption = None,
) -> None:
    """Keep a federation's queue, or run one plan's rounds. Started again, it resumes."""
    plan, roster = _plan_and_roster(files)
    if plan is None:
        _only_for("a plan", end_now=end_now or None)
        with as_service(stopped=_RESUMES):
            from veilfed.deployment.standing.coordinator_service import serve_federation

            return serve_federation(
                roster,
                out=out,
                listen=listen,
                test=test,
                deadline=deadline,
                gather=gather,
                wait=wait,
                metrics=metrics,
                home=home,
            )
    _only_for("a standing roster", metrics=metrics)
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
    files: PlanAndRoster,
    connect: Annotated[str, typer.Option(metavar="HOST:PORT", help="The coordinator.")],
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With a plan: this site's records.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Test keys, data, model and connection, and spend nothing."),
    ] = False,
    proxy: ProxyOption = None,
    wait: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Give up after this long with no coordinator. By default a week, or without a "
            "plan never.",
        ),
    ] = None,
    metrics: Metrics = None,
    home: HomeOption = None,
) -> None:
    """Serve a federation, or take part in one approved run. Started again, it resumes."""
    plan, roster = _plan_and_roster(files)
    if plan is None:
        _only_for("a plan; a federation's site uses `veilfed dataset add`", data=data)
        with as_service(stopped=_RESUMES):
            from veilfed.deployment.standing.site_service import check_standing_site, serve_site

            if not check:
                serve_site(
                    roster, connect=connect, proxy=proxy, wait=wait, metrics=metrics, home=home
                )
            for line in check_standing_site(roster, connect, proxy, home):
                console.print(text("ok ", "green"), text(line))
            return
    _only_for("a standing roster", metrics=metrics)
    if data is None:
        raise typer.BadParameter("Give this site's records, as --data FILE.")
    with as_service():
        from veilfed.data.inspection import WARNING
        from veilfed.deployment.site_process import WAIT_SECONDS, check_site, run_site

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
        wait = WAIT_SECONDS if wait is None else wait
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


def _plan_and_roster(files: list[Path]) -> tuple[Path | None, Path]:
    if len(files) > 2:
        raise typer.BadParameter("Give a standing roster alone, or one run's plan and roster.")
    return (files[0] if len(files) == 2 else None), files[-1]


def _only_for(what: str, **options: object) -> None:
    for name in (name for name, value in options.items() if value is not None):
        raise typer.BadParameter(f"--{name.replace('_', '-')} goes with {what}.")
