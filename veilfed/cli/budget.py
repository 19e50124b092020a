"""`veilfed budget`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.options import PlanFile, Settings
from veilfed.cli.terminal import console, errors, text
from veilfed.errors import VeilfedError


def budget(
    plan: PlanFile,
    roster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the sites from this roster.")
    ] = None,
    sizes: Annotated[
        list[int] | None,
        typer.Option("--size", metavar="N", help="A site's declared size; once for each site."),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Splits the plan's simulation data.")
    ] = 0,
    settings: Settings = None,
    statement: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML statement to print and sign.")
    ] = None,
    purpose: Annotated[str, typer.Option(help="What the model is for, for the statement.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show the noise, epsilon per round and bytes per round, before any training."""
    from veilfed.plan.loading import load_plan, parse_overrides

    # These checks are quick, and come before the seconds that importing torch takes.
    loaded = load_plan(plan, parse_overrides(settings or []))
    if bool(statement) != bool(purpose):
        raise VeilfedError("--statement and --purpose go together. Give both or neither.")

    from veilfed.audit.pages import write_statement
    from veilfed.audit.words import plan_digest
    from veilfed.cli.audit_tables import print_description, print_table
    from veilfed.experiments import budgeting

    forecast = budgeting.budget(loaded, roster=roster, sizes=sizes or (), seed=seed)
    if statement:
        write_statement(forecast, statement, purpose)
    if as_json:
        sys.stdout.write(json.dumps(forecast.to_dict(), indent=2) + "\n")
    else:
        for table in forecast.tables():
            print_table(table)
        print_description(forecast.description)
        console.print(f"Plan  {plan_digest(forecast.agreement)}")
        if forecast.final:
            console.print(f"Run   {forecast.agreement.digest}")
    if statement:
        errors.print(text(f"Wrote {statement}"))
