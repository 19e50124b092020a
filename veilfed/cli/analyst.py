"""`veilfed submit`, `runs`, `sites`, `cancel` and `fetch`: an analyst's commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veilfed.cli.estimates import show
from veilfed.cli.options import OutFolder, PlanFile, Settings, overrides
from veilfed.cli.service import EXIT_ENDED_EARLY, HomeOption, ProxyOption, RunArgument, quiet_grpc
from veilfed.cli.standing import show_request
from veilfed.cli.terminal import console, errors, show_summary, text
from veilfed.errors import VeilfedError
from veilfed.text import listed, printable

if TYPE_CHECKING:
    from veilfed.deployment.home import Home
    from veilfed.deployment.standing.analyst import Analyst
    from veilfed.deployment.standing.messages import RunView

Connect = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The coordinator. It is remembered.")
]
RosterOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The federation's roster. It is remembered.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def submit(
    plan: PlanFile,
    data: Annotated[
        str | None, typer.Option(metavar="NAME", help="The data set, if there are several.")
    ] = None,
    purpose: Annotated[
        str | None, typer.Option(help="What it is for. Each site sees and records it.")
    ] = None,
    evaluate: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Evaluate the model of this plan's run.")
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Ask only these sites. Can be repeated."),
    ] = None,
    gather: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For the other sites, once enough have approved."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Wait for the result, and put it here.")
    ] = None,
    settings: Settings = None,
    connect: Connect = None,
    roster: RosterOption = None,
    proxy: ProxyOption = None,
    home: HomeOption = None,
) -> None:
    """Sign a run and put it in the federation's queue. What no rule covers goes to a person."""
    from veilfed.agreement.request import NO_PURPOSE
    from veilfed.agreement.run_folder import RunFolder
    from veilfed.plan.loading import load_plan
    from veilfed.simulation.studies import for_trained, trained_run

    if out:
        RunFolder(out).check_unused()
    if evaluate:
        trained, model = trained_run(RunFolder(evaluate))
        changes = overrides(settings) | {"model.weights": model.absolute()}
        loaded = for_trained(load_plan(plan, changes, with_table="evaluation"), trained)
    else:
        loaded = load_plan(plan, overrides(settings))
    with _analyst(connect, roster, proxy, home) as analyst:
        names = {name for view in analyst.sites().values() for name in view.offers}
        if data is None and len(names) != 1:
            raise VeilfedError(f"Give --data NAME. What is on offer: {listed(sorted(names))}.")
        fields = {"purpose": purpose or NO_PURPOSE, "ask": True, "gather": gather}
        view = analyst.submit(*analyst.request(loaded, data or min(names), site or (), **fields))
        console.print(f"Submitted run {view.id}.")
        if out:
            _collect(analyst, view, out)


def fetch(
    run: RunArgument,
    out: OutFolder,
    connect: Connect = None,
    roster: RosterOption = None,
    proxy: ProxyOption = None,
    home: HomeOption = None,
) -> None:
    """Wait for a submitted run to end, and copy its result and its ledgers."""
    from veilfed.agreement.run_folder import RunFolder

    RunFolder(out).check_unused()
    with _analyst(connect, roster, proxy, home) as analyst:
        _collect(analyst, analyst.run(run), out)


def cancel(
    run: RunArgument,
    connect: Connect = None,
    roster: RosterOption = None,
    proxy: ProxyOption = None,
    home: HomeOption = None,
) -> None:
    """End a submitted run. What it has released stays charged."""
    with _analyst(connect, roster, proxy, home) as analyst:
        console.print(f"Run {analyst.cancel(run).id} is cancelled.")


def runs(
    run: Annotated[str | None, typer.Argument(help="Show this run alone.")] = None,
    as_json: AsJson = False,
    connect: Connect = None,
    roster: RosterOption = None,
    proxy: ProxyOption = None,
    home: HomeOption = None,
) -> None:
    """List runs: an analyst's own, the organiser's whole queue, or those at a site."""
    from veilfed.deployment.home import Home

    if (place := Home.at(home)).account.exists():
        return _runs_at_site(place, run, as_json)
    with _analyst(connect, roster, proxy, home) as analyst:
        from veilfed.deployment.standing.overview import progress_in_words

        analyst.sites()
        views = analyst.runs() if run is None else [analyst.run(run)]
    if as_json:
        print(json.dumps([view.model_dump(mode="json") for view in views], indent=2))
        return
    for view in reversed(views):
        cost = "no privacy" if view.epsilon is None else f"epsilon {view.epsilon:g}"
        console.print(text(progress_in_words(view)))
        asked = f"{view.kind.capitalize()} on {view.data}, {cost}, by {view.analyst}"
        console.print(text(f"  {asked}, {view.submitted} UTC: {view.purpose}", "dim"))
    if not views:
        console.print("No run has been submitted.")


def sites(
    as_json: AsJson = False,
    connect: Connect = None,
    roster: RosterOption = None,
    proxy: ProxyOption = None,
    home: HomeOption = None,
) -> None:
    """Show which sites are connected, what they offer and what they have left."""
    with _analyst(connect, roster, proxy, home) as analyst:
        from veilfed.cli.tables import print_table
        from veilfed.deployment.standing.overview import offers_in_words, site_rows, sites_table

        found = analyst.sites()
    if as_json:
        print(json.dumps(site_rows(found, analyst.roster), indent=2))
        return
    print_table(sites_table(found, analyst.roster))
    for line in offers_in_words(found):
        console.print(text(printable(line)))


def _analyst(
    connect: str | None, roster: Path | None, proxy: str | None, home: Path | None
) -> "Analyst":
    quiet_grpc()
    from veilfed.deployment.standing.analyst import Analyst

    return Analyst(connect, roster, proxy, home)


def _collect(analyst: "Analyst", view: "RunView", out: Path) -> None:
    from veilfed.agreement.run_folder import RunFolder
    from veilfed.deployment.standing.overview import wait_in_words
    from veilfed.workloads.study_results import read_results

    view = wait_in_words(analyst, view, lambda line: errors.print(text(line, "dim")))
    analyst.fetch(view, folder := RunFolder(out))
    if view.kind == "training":
        show_summary(folder.read_summary(), out)
    elif folder.read_agreement().plan.own_study:
        console.print(text(f"Read it with: veilfed study {out} --plan PLAN"))
    else:
        show(read_results(out), as_json=False)
    if view.state != "finished":
        raise typer.Exit(EXIT_ENDED_EARLY)


def _runs_at_site(home: "Home", run: str | None, as_json: bool) -> None:
    from veilfed.deployment.standing.inbox import find_waiting, waiting
    from veilfed.reports.site_report import state_in_words

    if run is not None and not as_json:
        return show_request(find_waiting(home, run))
    decisions, keys = home.decisions(), ("analyst", "data", "workload", "purpose", "who", "reason")
    rows: list[dict[str, Any]] = [
        {
            "run": name,
            "state": "refused" if entry["kind"] == "refusal" else state_in_words(decisions, entry),
        }
        | {key: entry.get(key) for key in keys}
        for name, entry in sorted(
            (decisions.refusals | decisions.approvals).items(), key=lambda item: item[1]["index"]
        )
    ]
    for each in waiting(home, decisions):
        why = {"who": None, "reason": each.why_it_waits(decisions)}
        rows.append({"run": each.request.id, "state": "waiting", **each.about(), **why})
    rows = [row for row in rows if row["run"].startswith((run or "")[:16])]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows:
        decided = f" Decided by {row['who']}." if row["who"] else ""
        console.print(
            text(f"Run {row['run']}: {row['state']}.{decided} {row['reason'] or ''}".strip())
        )
        if row["analyst"]:
            asked = f"{row['workload'].capitalize()} on {row['data']}, by {row['analyst']}"
            console.print(text(f"  {asked}: {row['purpose']}", "dim"))
    if not rows:
        console.print("No run has reached this site.")
