"""`veilfed keygen`, `account`, `withdraw` and `recover`: a party's keys and its account."""

from typing import Annotated

import typer

from veilfed.cli.options import overrides
from veilfed.cli.service import By, HomeOption, Reason, RunArgument
from veilfed.cli.status import status
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError


def keygen(
    name: Annotated[str | None, typer.Argument(help="This party's name.")] = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="EPSILON", help="A site's lifetime budget, over all of its runs."),
    ] = None,
    delta: Annotated[float, typer.Option(help="The lifetime budget's delta.")] = 1e-4,
    coordinator: Annotated[
        bool, typer.Option("--coordinator", help="Keys for a coordinator, which has no budget.")
    ] = False,
    analyst: Annotated[
        bool, typer.Option("--analyst", help="Keys for an analyst, who submits runs.")
    ] = False,
    renew: Annotated[
        bool, typer.Option("--renew", help="Replace the keys, and keep the name and the account.")
    ] = False,
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Make this party's private keys and its public card."""
    from veilfed.deployment import identity

    if [budget is not None, coordinator, analyst, renew].count(True) != 1 or (
        name is None
    ) != renew:
        raise VeilfedError(
            "Use one of `keygen NAME --budget EPSILON` (a site), `keygen NAME --coordinator`, "
            "`keygen NAME --analyst` and `keygen --renew`."
        )
    if name is None:
        card = identity.renew_keys(by=by, home=home)
    else:
        card = identity.keygen(name, budget=budget, delta=delta, by=by, home=home)
    console.print(text(f"Send this public card to the organiser: {card}"))
    console.print(text(f"Everything else in {card.parent} stays on this machine."))


def account(
    reason: Reason,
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

    if budget is None and delta is None and group is None and not policy:
        raise VeilfedError("Give --budget, --delta, --policy or --group.")
    rules = overrides(policy)
    change_account(
        reason=reason, budget=budget, delta=delta, policy=rules, group=group, by=by, home=home
    )
    status(home=home)


def withdraw(
    run: RunArgument,
    reason: Reason,
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Leave a run. A running site releases nothing more, and stops."""
    from veilfed.deployment.account import withdraw as leave

    charged = leave(run, reason=reason, by=by, home=home)
    cost = (
        "released results, so its cost stays" if charged else "released nothing and costs nothing"
    )
    console.print(f"Withdrawn. The run {cost}.")
    console.print("A running site tells the coordinator. If none runs, start `veilfed site` once.")


def recover(
    name: Annotated[str, typer.Argument(help="This site's name.")],
    old_budget: Annotated[
        float, typer.Option(metavar="EPSILON", help="The lost lifetime budget. All is charged.")
    ],
    budget: Annotated[
        float, typer.Option(metavar="EPSILON", help="The new lifetime budget, the old included.")
    ],
    old_delta: Annotated[float, typer.Option(help="The lost budget's delta.")] = 1e-4,
    delta: Annotated[float, typer.Option(help="The new budget's delta, the old included.")] = 2e-4,
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Start again after losing a site's keys or account, with the worst case charged."""
    from veilfed.deployment.identity import recover as start_again

    card = start_again(
        name,
        old_budget=old_budget,
        budget=budget,
        old_delta=old_delta,
        delta=delta,
        by=by,
        home=home,
    )
    status(home=home)
    console.print(text(f"Send this new public card to the organiser: {card}"))
