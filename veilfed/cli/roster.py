"""`veilfed roster`."""

from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.options import PlanFile
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError


def roster(
    plan: PlanFile,
    sites: Annotated[
        list[str],
        typer.Argument(metavar="CARD=SIZE...", help="Each site's card and the size it declared."),
    ],
    coordinator: Annotated[Path, typer.Option(metavar="CARD", help="The coordinator's card.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")] = Path("roster.json"),
) -> None:
    """List the parties of one run, and show the digest that sites will approve."""
    from veilfed.deployment.rosters import make_roster, read_roster, spoken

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
