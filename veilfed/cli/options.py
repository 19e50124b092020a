"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="The plan, a TOML file.")]
OutFolder = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new folder for results.")]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Repeats a run bit for bit.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as privacy.epsilon=1."),
]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="Work in N processes on this machine.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Work on this Dask scheduler's workers.")
]


def overrides(settings: list[str] | None) -> dict[str, Any]:
    from veilfed.plan.loading import parse_overrides

    return parse_overrides(settings or [])
