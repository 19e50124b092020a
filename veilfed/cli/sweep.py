"""`veilfed sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.options import Jobs, PlanFile, Scheduler, Settings
from veilfed.cli.terminal import console, errors, text
from veilfed.errors import VeilfedError


def sweep(
    plan: PlanFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or a sweep's to resume.")],
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to compare, such as privacy.epsilon=1,3."),
    ] = None,
    tune: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to choose among on validation records."),
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds, counted from 0.")] = 3,
    settings: Settings = None,
    baselines: Annotated[
        bool, typer.Option(help="Also train on the pooled data, and at each site alone.")
    ] = True,
    metric: Annotated[str | None, typer.Option(help="What to compare and tune on.")] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write the curves for TensorBoard.")
    ] = False,
) -> None:
    """Compare settings of a plan over several seeds, in simulation."""
    from veilfed.cli.audit_tables import print_table
    from veilfed.experiments.sweep import sweep as run
    from veilfed.experiments.sweep_grid import parse_choices
    from veilfed.experiments.sweep_results import results_table
    from veilfed.plan.loading import parse_overrides

    try:
        results = run(
            plan,
            out,
            vary=parse_choices(vary or []),
            tune=parse_choices(tune or []),
            seeds=seeds,
            overrides=parse_overrides(settings or []),
            baselines=baselines,
            metric=metric,
            jobs=jobs,
            scheduler=scheduler,
            tensorboard=tensorboard,
            on_run=lambda settled, total: errors.print(text(f"Run {settled}/{total}", "dim")),
        )
    except KeyboardInterrupt:
        errors.print(text("Stopped. Finished runs are kept, and the same command does the rest."))
        raise
    print_table(results_table(results))
    console.print(text(f"Results are in {out}"))
    for row in results["rows"]:
        for failed in (each for each in row["runs"] if "error" in each):
            raise VeilfedError(
                f"{results['failed']} of the runs failed, and the same command tries them again. "
                f"The first was {row['name']}, seed {failed['seed']}: {failed['error']}"
            )
