"""`veilfed demo`."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table

from veilfed.cli.estimates import show
from veilfed.cli.service import as_service
from veilfed.cli.terminal import console, show_summary, text

if TYPE_CHECKING:
    from veilfed.deployment.demo import Demo

_INTRODUCTION = """\
Four sites train a breast cancer classifier. Nobody sees another's records
or updates. Each site is a process that dials the coordinator over mutual TLS.
"""


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder. By default, a fresh one here.")
    ] = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the federation and a site's console running.")
    ] = False,
) -> None:
    """Run a coordinator and four site processes on this machine: one training, and one question."""
    from rich.live import Live

    with as_service(show_events=False, stopped="Stopped." if keep else None):
        from veilfed.agreement.run_folder import RunFolder
        from veilfed.deployment.demo import EPSILON, ROUNDS, SIZES, demo_federation, fresh_folder

        folder, display = out or fresh_folder(), _Display(ROUNDS, SIZES, EPSILON)
        RunFolder(folder).check_unused()
        console.print(_INTRODUCTION, soft_wrap=False)
        with ExitStack() as running:
            with Live(console=console, get_renderable=display.draw):
                federation = running.enter_context(demo_federation(display.take_in))
                summary = federation.train(folder)
            display.is_over = True
            _show_training(summary, folder)
            console.print(
                text("\nThe same sites now answer: are malignant tumours larger?\n", "bold")
            )
            show(federation.answer(folder / "question"), as_json=False)
            console.print(text(f"\nNext: veilfed audit {folder}, or veilfed report {folder}"))
            if keep:
                _leave_running(federation)


def _show_training(summary: Mapping[str, Any], folder: Path) -> None:
    from veilfed.audit.verification import audit_run
    from veilfed.cli.tables import print_problems, print_table
    from veilfed.reports.tables import sites_table

    audit = audit_run(folder)
    console.print("\n")
    print_table(sites_table(audit))
    console.print(text(audit.headline, "bold green" if audit.ok else "bold red"), end="\n\n")
    show_summary(summary, folder)
    if not audit.ok:
        print_problems(audit)
    if not audit.ok or summary["status"] != "finished":
        raise typer.Exit(1)


def _leave_running(federation: "Demo") -> None:
    from veilfed.console.app import serving_console
    from veilfed.console.logins import new_login
    from veilfed.deployment.demo import DATA, QUESTION
    from veilfed.deployment.loopback import ANALYST, OFFICER
    from veilfed.deployment.standing.rules import revoke

    parties, site = federation.parties, next(iter(federation.sites))
    revoke(1, reason="So that you can decide.", by=OFFICER, home=(home := parties.home(site)).path)
    federation.submit(QUESTION, "A request for you to approve or refuse.")
    with serving_console(home, 0) as address:
        lines = [
            f"\nThe federation goes on running. You are the privacy officer of {site}, where a",
            "request waits. Without your answer, a run starts after ten minutes with the others.",
            f"  Console:  {address}",
            f"  Name:     {OFFICER}",
            f"  Password: {new_login(home, OFFICER)}",
            "\nAsk a question of your own, from Python:",
            "  import veilfed",
            f"  fed = veilfed.connect({federation.address!r}, data={DATA!r},",
            f"      roster={str(parties.roster)!r},",
            f"      home={str(parties.home(ANALYST).path)!r},",
            f"      columns={QUESTION['task']['columns']!r})",
            '  fed.describe(["diagnosis"], epsilon=1)',
            "\nCtrl-C ends it, and deletes its keys and accounts.",
        ]
        console.print(text("\n".join(lines)))
        while True:
            federation.check_sites()
            time.sleep(1)


class _Display:
    """A live table on a terminal, and a line a round anywhere else."""

    def __init__(self, rounds: int, sizes: Mapping[str, int], budget: float) -> None:
        self._rounds, self._sizes, self._budget = rounds, sizes, budget
        self._headline = "Making keys, signing rules and starting the sites..."
        self._epsilons = dict.fromkeys(sizes, 0.0)
        self._weights: Mapping[str, float] = {}
        self.is_over = False

    def take_in(self, entry: Mapping[str, Any]) -> None:
        if self.is_over:
            return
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
