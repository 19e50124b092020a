"""`veilfed withdraw`."""

from typing import Annotated

import typer

from veilfed.cli.deploying import By, HomeOption
from veilfed.cli.terminal import console


def withdraw(
    run: Annotated[str, typer.Argument(help="The start of the run's digest, as `status` shows.")],
    reason: Annotated[str, typer.Option(help="Why. It goes on the record.")],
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
