"""`veilfed keygen`."""

from typing import Annotated

import typer

from veilfed.cli.deploying import By, HomeOption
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
    renew: Annotated[
        bool, typer.Option("--renew", help="Replace the keys, and keep the name and the account.")
    ] = False,
    by: By = None,
    home: HomeOption = None,
) -> None:
    """Make this party's private keys and its public card."""
    from veilfed.deployment import identity

    if [budget is not None, coordinator, renew].count(True) != 1 or (name is None) != renew:
        raise VeilfedError(
            "Use one of `keygen NAME --budget EPSILON` (a site), `keygen NAME --coordinator` "
            "and `keygen --renew`."
        )
    if name is None:
        card = identity.renew_keys(by=by, home=home)
    else:
        card = identity.keygen(name, budget=budget, delta=delta, by=by, home=home)
    console.print(text(f"Send this public card to the organiser: {card}"))
    console.print(text(f"Everything else in {card.parent} stays on this machine."))
