"""`veilfed recover`."""

from typing import Annotated

import typer

from veilfed.cli.deploying import By, HomeOption
from veilfed.cli.status import status
from veilfed.cli.terminal import console, text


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
