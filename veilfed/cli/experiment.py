"""`veilfed init`, `budget`, `simulate`, `sweep` and `predict`."""

import csv
import io
import json
import re
import sys
import zipfile
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from veilfed.cli.options import Jobs, OutFolder, PlanFile, Scheduler, Seed, Settings, overrides
from veilfed.cli.terminal import (
    check_new,
    check_plot_file,
    console,
    errors,
    progress_of,
    show_summary,
    text,
    write_or_print,
    write_plot,
)
from veilfed.errors import VeilfedError


def simulate(
    plan: PlanFile,
    out: OutFolder,
    seed: Seed = None,
    settings: Settings = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the learning curve and the calibration here."),
    ] = None,
) -> None:
    """Train with simulated sites."""
    from veilfed.agreement.run_folder import RunFolder
    from veilfed.plan.loading import load_plan

    # These checks are quick, and come before the seconds that importing torch takes.
    loaded = load_plan(plan, overrides(settings))
    RunFolder(out).check_unused()
    check_plot_file(plot)

    from veilfed.simulation.simulation import Simulation

    simulation = Simulation(loaded, seed=seed)
    progress = progress_of(simulation.plan.rounds)
    try:
        summary = simulation.run_with_advice(RunFolder(out), progress, jobs, scheduler)
    except KeyboardInterrupt:
        errors.print(text(f"Stopped. A simulation does not resume: delete {out} to use it again."))
        raise
    show_summary(summary, out)
    if not summary["rounds"]:
        raise VeilfedError("No round succeeded, so the model is untrained.")
    write_plot(summary, plot)


def init(
    sample: Annotated[
        Path, typer.Option("--from", help="A public or synthetic table, or a data dictionary.")
    ],
    label: Annotated[str, typer.Option(help="The column to predict.")],
    kind: Annotated[
        Literal["classification", "regression"] | None,
        typer.Option(help="By default, what the label's values suggest."),
    ] = None,
    header: Annotated[
        str | None,
        typer.Option(help="For a file with no header: all its column names, as a,b,c."),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None,
        typer.Option(help="The decimal mark (task.decimal), where the file leaves it unclear."),
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="A workbook's sheet (task.sheet).")] = None,
    separator: Annotated[
        str | None, typer.Option(help="What stands between cells (task.separator), if in doubt.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of a file that is not UTF-8 (task.encoding).")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file, in place of standard output.")
    ] = None,
) -> None:
    """Draft a plan from a public sample or a data dictionary."""
    check_new(out, "plan")

    from veilfed.data.draft import draft_plan

    names = [name.strip() for name in header.split(",")] if header else None
    draft = draft_plan(sample, label, kind, names, decimal, sheet, separator, encoding)
    write_or_print(draft, out)
    if out:
        console.print(text(f"Wrote {out}. Check its ranges, and read what its comments leave out."))


def budget(
    plan: PlanFile,
    roster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the sites from this roster.")
    ] = None,
    sizes: Annotated[
        list[int] | None,
        typer.Option("--size", metavar="N", help="A site's declared size; once for each site."),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Splits the plan's simulation data.")
    ] = 0,
    settings: Settings = None,
    statement: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML statement to print and sign.")
    ] = None,
    purpose: Annotated[str, typer.Option(help="What the model is for, for the statement.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    timed: Annotated[
        bool | None,
        typer.Option("--time/--no-time", help="Time a few steps. Off by default with --json."),
    ] = None,
) -> None:
    """Show the noise, epsilon per round, bytes per round and time, before any training."""
    from veilfed.plan.loading import load_plan

    # These checks are quick, and come before the seconds that importing torch takes.
    loaded = load_plan(plan, overrides(settings))
    if bool(statement) != bool(purpose):
        raise VeilfedError("--statement and --purpose go together. Give both or neither.")

    from veilfed.agreement.agreement import plan_digest
    from veilfed.cli.tables import print_description, print_table
    from veilfed.reports.pages import write_statement
    from veilfed.simulation.budget import budget as forecast_for

    timed = not as_json if timed is None else timed
    forecast = forecast_for(loaded, roster=roster, sizes=sizes or (), seed=seed, timed=timed)
    if statement:
        write_statement(forecast, statement, purpose)
    if as_json:
        sys.stdout.write(json.dumps(forecast.to_dict(), indent=2) + "\n")
    else:
        for table in forecast.tables():
            print_table(table)
        print_description(forecast.description)
        console.print(f"Plan  {plan_digest(forecast.agreement)}")
        if forecast.final:
            console.print(f"Run   {forecast.agreement.digest}")
    if statement:
        errors.print(text(f"Wrote {statement}"))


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
    from veilfed.cli.tables import print_table
    from veilfed.sweeps.grid import parse_choices
    from veilfed.sweeps.results import results_tables
    from veilfed.sweeps.sweep import sweep as run

    try:
        results = run(
            plan,
            out,
            vary=parse_choices(vary or []),
            tune=parse_choices(tune or []),
            seeds=seeds,
            overrides=overrides(settings),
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
    for table in results_tables(results):
        print_table(table)
    console.print(text(f"Results are in {out}"))
    for row in results["rows"]:
        for failed in (each for each in row["runs"] if "error" in each):
            raise VeilfedError(
                f"{results['failed']} of the runs failed, and the same command tries them again. "
                f"The first was {row['name']}, seed {failed['seed']}: {failed['error']}"
            )


def predict(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a model in one.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Records; no label is needed.")],
    plan: Annotated[
        Path | None, typer.Option(metavar="PLAN", help="The plan, for a factory's or a LoRA model.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new .csv or .npz file, or a new folder for masks."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="CHANCE", help="Answer yes from this chance on, not the run's own."),
    ] = None,
    settings: Settings = None,
) -> None:
    """Predict with a trained model: one line of CSV for each record, in the file's order."""
    if settings and plan is None:
        raise VeilfedError("--set changes the plan that --plan names. Give that too.")
    check_new(out, "predictions")

    from veilfed.agreement.files import write_atomically
    from veilfed.models import prediction
    from veilfed.plan.loading import load_plan

    given = None if plan is None else load_plan(plan, overrides(settings))
    columns = prediction.predict(run, file, given, threshold=threshold)
    if out is not None and out.suffix.lower() == ".npz":
        write_atomically(out, as_npz(columns))
    elif any(column.ndim > 1 for column in columns.values()):
        prediction.save_masks(run, file, out, columns)
    else:
        write_or_print(as_csv(columns), out)


def as_npz(columns: Mapping[str, Any]) -> bytes:
    """`numpy.savez` would pickle text, and cannot name an array `file`."""
    from numpy.lib.format import write_array

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, column in columns.items():
            # A class's name may be part of a column's, and must not become a path.
            with archive.open(re.sub(r"[/\\]", "_", name) + ".npy", "w", force_zip64=True) as file:
                write_array(file, column.astype(str) if column.dtype == object else column)
    return content.getvalue()


def as_csv(columns: Mapping[str, Iterable[object]]) -> str:
    """Safe to open in a spreadsheet, and to print."""
    from veilfed.reports.exports import spreadsheet_cell

    content = io.StringIO()
    rows = chain([columns], zip(*columns.values(), strict=True))
    csv.writer(content, lineterminator="\n").writerows(map(spreadsheet_cell, row) for row in rows)
    return content.getvalue()
