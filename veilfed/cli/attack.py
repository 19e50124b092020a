"""`veilfed attack`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veilfed.attacks.choices import CANARIES, LEAST_CANARIES, MOST_CANARIES, Attack
from veilfed.cli.options import PlanFile, Seed, Settings, overrides
from veilfed.cli.terminal import console, errors, text
from veilfed.text import count

if TYPE_CHECKING:
    from veilfed.attacks.suite import Leakage
    from veilfed.reports.tables import TextTable


def attack(
    plan: PlanFile,
    only: Annotated[
        list[Attack] | None, typer.Option(help="Run this attack alone; may be repeated.")
    ] = None,
    canaries: Annotated[
        int,
        typer.Option(min=LEAST_CANARIES, max=MOST_CANARIES, help="More give a tighter bound."),
    ] = CANARIES,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the inverted images in this PNG.")
    ] = None,
    seed: Seed = None,
    settings: Settings = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure what a simulation leaks. Exits with 1 if that is more than its epsilon allows."""
    from veilfed.plan.loading import load_plan

    # This check is quick, and comes before the seconds that importing torch takes.
    loaded = load_plan(plan, overrides(settings))

    from veilfed.attacks import suite
    from veilfed.cli.tables import print_table

    leakage = suite.attack(
        loaded,
        only=only or (),
        canaries=canaries,
        picture=picture,
        seed=seed,
        on_start=lambda name: errors.print(f"Trying {name}"),
    )
    if as_json:
        sys.stdout.write(json.dumps(leakage.to_dict(), indent=2) + "\n")
    else:
        for table in _tables(leakage):
            print_table(table)
        for name, reason in leakage.skipped.items():
            console.print(text(f"Skipped {name}: {reason}."))
        console.print(f"Seed {leakage.seed}")
    if picture:
        errors.print(text(f"Wrote {picture}"))
    if leakage.canaries and not leakage.canaries.holds:
        errors.print(text("The canaries leak more than the claimed epsilon allows.", "bold red"))
        raise typer.Exit(1)


def _tables(leakage: "Leakage") -> Iterator["TextTable"]:
    from veilfed.reports.tables import TextTable

    if audit := leakage.canaries:
        alone = []
        if scores := audit.scores:
            alone = [
                ["Claimed for the accuracy scores alone", f"{scores.claimed_epsilon:.2f}"],
                ["Their lower bound", f"{scores.lower_bound:.2f}"],
            ]
        trials = (
            f"{audit.steps:,} steps at sampling rate {audit.sampling_rate:.3g}, as at {audit.site}."
        )
        if audit.largest_shift is not None:
            trials = (
                f"{count(audit.steps, 'sum')}. One more unit at {audit.site} moved a sum by "
                f"at most {audit.largest_shift:.3f} times its bound, where 1 is allowed."
            )
        yield TextTable(
            f"Canaries: the claim {'holds' if audit.holds else 'FAILS'}",
            [f"At delta {audit.delta:g}", "Epsilon"],
            [
                ["Claimed in the ledger", f"{audit.claimed_epsilon:.2f}"],
                ["Lower bound, 95% confidence", f"{audit.lower_bound:.2f}"],
                ["The same, with no assumption", f"{audit.lower_bound_without_assumption:.2f}"],
                *alone,
            ],
            f"{audit.trials:,} trials of {trials} The lower bound assumes that an "
            "attacker's two kinds of error trade off as they do for Gaussian noise.",
        )
    if guess := leakage.membership:
        rows = [
            ["AUC", f"{guess.auc:.3f}"],
            ["AUC by chance", f"0.5 +/- {guess.auc_margin:.3f}"],
            [f"Members found at {guess.false_alarms:.1%} false alarms", f"{guess.found:.1%}"],
        ]
        if guess.found_at_most is not None:
            rows.append(["The most that epsilon allows", f"{guess.found_at_most:.1%}"])
        yield TextTable(
            "Membership inference on the final model",
            ["Measure", "Value"],
            rows,
            f"By the loss of {guess.members:,} members and {guess.outsiders:,} others. This attack "
            "is a simple one: that it fails does not show that all would.",
        )
    if inversion := leakage.inversion:
        yield TextTable(
            "Gradient inversion",
            ["Update", "Mean squared error", "Identified"],
            [
                [kind, f"{found.squared_error:.4f}", f"{found.identified} of {inversion.victims}"]
                for kind, found in inversion.updates.items()
            ],
            f"Each victim holds one image, to be picked out from {inversion.line_up:,}. Guessing "
            f"the mean image gives an error of {inversion.blind_error:.4f}.",
        )
