"""`veilfed demo`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table

from veilfed.cli.service import as_service
from veilfed.cli.terminal import console, show_summary, text

_INTRODUCTION = """\
Four sites train a breast cancer classifier. Nobody sees another's records
or updates. Each site is a process that dials the coordinator over mutual TLS.
"""


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder. By default, a fresh one here.")
    ] = None,
) -> None:
    """Run a coordinator and four site processes on this machine, and audit the result."""
    from rich.live import Live

    with as_service(show_events=False):
        from veilfed.deployment.demo import EPSILON, ROUNDS, SIZES, fresh_folder, run_demo

        folder, display = out or fresh_folder(), _Display(ROUNDS, SIZES, EPSILON)
        console.print(_INTRODUCTION, soft_wrap=False)
        with Live(console=console, get_renderable=display.draw):
            summary = run_demo(folder, display.take_in)

    from veilfed.audit.verification import audit_run
    from veilfed.cli.tables import print_problems, print_table
    from veilfed.reports.tables import sites_table

    audit = audit_run(folder)
    console.print("\n")
    print_table(sites_table(audit))
    console.print(text(audit.headline, "bold green" if audit.ok else "bold red"), end="\n\n")
    show_summary(summary, folder)
    console.print(text(f"Next: veilfed audit {folder}, or veilfed report {folder}"))
    if not audit.ok:
        print_problems(audit)
    if not audit.ok or summary["status"] != "finished":
        raise typer.Exit(1)


class _Display:
    """A live table on a terminal, and a line a round anywhere else."""

    def __init__(self, rounds: int, sizes: Mapping[str, int], budget: float) -> None:
        self._rounds, self._sizes, self._budget = rounds, sizes, budget
        self._headline = "Making keys, approving the plan and starting the sites..."
        self._epsilons = dict.fromkeys(sizes, 0.0)
        self._weights: Mapping[str, float] = {}

    def take_in(self, entry: Mapping[str, Any]) -> None:
        self._epsilons |= entry["epsilons"]
        if entry["outcome"] != "done":
            return
        self._weights = entry["weights"]
        accuracy = entry["test"]["accuracy"]
        self._headline = f"Round {entry['round']:2}/{self._rounds}  test accuracy {accuracy:.1%}"
        if not console.is_terminal:
            spent = "  ".join(f"{site} {epsilon:.2f}" for site, epsilon in self._epsilons.items())
            console.print(f"{self._headline}  epsilon: {spent}")

    def draw(self) -> RenderableType:
        if not console.is_terminal:
            return Group()
        table = Table("Site", "Records", "Weight", "Epsilon", "", box=None, pad_edge=False)
        for site, epsilon in self._epsilons.items():
            table.add_row(
                site,
                str(self._sizes[site]),
                f"{self._weights.get(site, 0):.0%}",
                f"{epsilon:.2f} of {self._budget:g}",
                ProgressBar(self._budget, epsilon, width=30),
            )
        return Group(text(self._headline, "bold"), table)
