"""A site's decisions in a standing federation: rosters, rules, requests, code and the console."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veilfed.cli.service import By, HomeOption, Reason, RunArgument, as_service
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError

if TYPE_CHECKING:
    from veilfed.deployment.standing.inbox import Incoming


def make_roster(
    sites: list[str], coordinator: Path, analysts: list[Path], out: Path, previous: Path | None
) -> None:
    from veilfed.deployment.rosters import spoken
    from veilfed.deployment.standing.membership import (
        changes_in_words,
        make_federation,
        read_standing,
    )

    if sized := [site for site in sites if "=" in site and not Path(site).exists()]:
        raise VeilfedError(
            f"{sized[0]!r} has a size, which goes with a plan. In a standing federation, each data "
            "set declares its own."
        )
    earlier = read_standing(previous) if previous else None
    digest = make_federation(
        coordinator=coordinator, sites=sites, analysts=analysts, out=out, previous=previous
    )
    console.print("\n".join(changes_in_words(earlier, read_standing(out))))
    if not analysts:
        console.print("It lists no analyst, so nobody can ask. An analyst's card takes --analyst.")
    to = "any new party; the coordinator passes it on to its sites" if previous else "every party"
    console.print(text(f"Send {out} to {to}."))
    console.print(text(f"Digest: {spoken(digest)}", "bold"))


def join(
    roster: Annotated[
        Path | None, typer.Argument(help="By default, the later one that the coordinator has sent.")
    ] = None,
    digest: Annotated[
        str | None, typer.Option(help="Accept without asking, if the roster has this digest.")
    ] = None,
    decline: Annotated[bool, typer.Option("--decline", help="Record a refusal instead.")] = False,
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Accept a federation's roster for this site."""
    from veilfed.deployment.home import Home
    from veilfed.deployment.rosters import spoken
    from veilfed.deployment.standing.membership import RosterChange

    change = RosterChange.proposed(Home.at(home), roster)
    console.print(text("\n".join(change.in_words())))
    if digest is None:  # after a wrong one, the right one would invite pasting in place of a call
        console.print(text(f"Digest: {spoken(change.new.digest)}", "bold"))
    if digest is None and not decline:
        console.print(text(change.whom_to_call()))
        if change.new_keys:
            decline = not typer.confirm("Is theirs the same, and do you accept this roster?")
            digest = change.new.digest
    if decline:
        change.decline(by)
        console.print("Declined. This site takes no part in runs with parties that it lacks.")
        return
    change.accept(digest, by)
    console.print("Accepted." + " Next: `veilfed dataset add`." * (not change.decisions.data_sets))


def allow(
    analyst: Annotated[str, typer.Argument(help="The analyst's name on the roster.")],
    data: Annotated[str, typer.Option(metavar="NAME", help="The data set.")],
    epsilon: Annotated[float, typer.Option(help="The most for one run.")],
    total: Annotated[float, typer.Option(help="The most for the sum of its runs' epsilons.")],
    reason: Reason,
    kind: Annotated[
        list[str] | None,
        typer.Option(help="study, training or evaluation. Can be repeated. By default, all."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="Its last day. By default, in a year.")
    ] = None,
    delta: Annotated[float | None, typer.Option(help="The most for one run: 1e-5.")] = None,
    protection: Annotated[str | None, typer.Option(help="The least: masks, or masks+he.")] = None,
    shared_noise: Annotated[
        bool, typer.Option("--shared-noise", help="Also cover runs whose sites share the noise.")
    ] = False,
    parameters: Annotated[
        int | None, typer.Option(metavar="N", help="The largest model: 10 million.")
    ] = None,
    replaces: Annotated[
        int | None, typer.Option(metavar="RULE", help="Edit this rule. What it has used counts.")
    ] = None,
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Sign a standing rule, which approves an analyst's runs in advance."""
    from veilfed.deployment.home import Home
    from veilfed.deployment.standing.rules import allow as sign

    limits = {"kinds": kind, "until": until, "delta": delta, "protection": protection}
    limits |= {"shared_noise": shared_noise, "parameters": parameters, "replaces": replaces}
    given: dict[str, Any] = {key: value for key, value in limits.items() if value is not None}
    number = sign(
        analyst, data=data, epsilon=epsilon, total=total, reason=reason, by=by, home=home, **given
    )
    console.print(text(f"Rule {number}: {Home.at(home).decisions().rules[number].rule.in_words()}"))


def rules(
    revoke: Annotated[int | None, typer.Option(metavar="RULE", help="End this rule.")] = None,
    reason: Annotated[str, typer.Option(help="With --revoke: why.")] = "",
    by: By = None,
    home: HomeOption = None,
) -> None:
    """List this site's standing rules, or end one."""
    from veilfed.cli.tables import print_table
    from veilfed.deployment.home import Home
    from veilfed.deployment.standing.rules import revoke as end
    from veilfed.reports.site_report import rules_table

    if revoke is not None:
        end(revoke, reason=reason, by=by, home=home)
    table = rules_table(Home.at(home).decisions())
    print_table(table) if table.rows else console.print("There is no standing rule.")


def show_request(incoming: "Incoming") -> None:
    from veilfed.cli.tables import print_description
    from veilfed.reports.description import describe

    decisions, facts = incoming.home.decisions(), incoming.in_words()
    console.print(text("\n".join(f"{name}: {value}" for name, value in facts.items())), end="\n\n")
    review = incoming.examine(decisions)
    print_description(describe(review.run_terms, [review.terms]))
    for name, value in incoming.cost_in_words(decisions, review).items():
        console.print(f"{name}: {value}")


def approve_request(run: str, by: str | None, home: Path | None) -> None:
    from veilfed.deployment.home import Home
    from veilfed.deployment.standing.inbox import find_waiting

    show_request(incoming := find_waiting(Home.at(home), run))
    if sys.stdin.isatty() and not typer.confirm("Do you approve this run?"):
        raise VeilfedError("The run still waits. `veilfed refuse` gives the analyst an answer.")
    incoming.approve(by)
    console.print("Approved.")


def refuse(
    run: RunArgument,
    reason: Annotated[str, typer.Option(help="Why. The analyst sees it.")] = "No reason was given.",
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Refuse an analyst's run that waits at this site."""
    from veilfed.deployment.standing.inbox import refuse_run

    refuse_run(run, reason=reason, by=by, home=home)
    console.print("Refused. It costs nothing.")


def install(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files, or folders.")],
    home: HomeOption = None,
) -> None:
    """Let submitted runs name these files by digest. Code among them can then run here."""
    from veilfed.deployment.standing.run_files import install as keep

    for path, digest in keep(paths, home=home).items():
        console.print(text(f"{digest[:16]}  {path}"))


def serve_console(
    port: Annotated[int, typer.Option(min=0, max=65535, help="On this machine alone.")] = 8470,
    login: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Make or renew this person's login, and exit."),
    ] = None,
    remove_login: Annotated[
        str | None, typer.Option(metavar="NAME", help="Remove this person's login, and exit.")
    ] = None,
    home: HomeOption = None,
) -> None:
    """Serve the web pages for a privacy officer or, in the coordinator's home, the organiser."""
    with as_service(show_events=False, stopped="Stopped."):
        from veilfed.console import logins
        from veilfed.console.app import serving_console
        from veilfed.deployment.home import Home, person

        place = Home.at(home)
        _ = place.identity
        if remove_login is not None:
            return logins.remove_login(place, remove_login)
        if login is not None or not (place.path / logins.LOGINS_FILE).exists():
            password = logins.new_login(place, name := login or person(None))
            console.print(text(f"Name: {name}\nPassword: {password}\nIt is not shown again."))
        if login is None:
            with serving_console(place, port) as address:
                console.print(f"The console is at {address}")
                while True:
                    time.sleep(1)
