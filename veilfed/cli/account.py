"""`veilfed account`."""

from typing import Annotated

import typer

from veilfed.cli.deploying import By, HomeOption
from veilfed.cli.status import status
from veilfed.errors import VeilfedError


def account(
    reason: Annotated[str, typer.Option(help="Why. It goes on the record.")],
    budget: Annotated[
        float | None, typer.Option(metavar="EPSILON", help="The new lifetime budget.")
    ] = None,
    delta: Annotated[float | None, typer.Option(help="The new lifetime delta.")] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="The least noise, protection, min_sites or colluders that this site accepts.",
        ),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Declare people who are in no other group.")
    ] = None,
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Change this site's lifetime budget or policy."""
    from veilfed.deployment.account import change_account
    from veilfed.plan.loading import parse_overrides

    if budget is None and delta is None and group is None and not policy:
        raise VeilfedError("Give --budget, --delta, --policy or --group.")
    rules = parse_overrides(policy or [])
    change_account(
        reason=reason, budget=budget, delta=delta, policy=rules, group=group, by=by, home=home
    )
    status(home=home)
