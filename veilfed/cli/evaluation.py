"""`veilfed evaluate`, and showing its estimates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from veilfed.cli.estimates import AsJson, NewFolder, Source, displays, read_or_run, show
from veilfed.cli.options import Seed, Settings
from veilfed.cli.terminal import check_plot_file, write_plot
from veilfed.errors import VeilfedError


@displays("evaluation")
def _show_evaluation(results: Mapping[str, Any]) -> None:
    from veilfed.cli.tables import print_table
    from veilfed.reports.evaluation import evaluation_tables

    for table in evaluation_tables(results):
        print_table(table)


def evaluate(
    source: Source,
    out: NewFolder = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="DIR|FILE", help="A training run's folder, or a weights file."),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also report each category of this column.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the calibration plot here.")
    ] = None,
    seed: Seed = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Read a run's private accuracy, AUC and calibration, or simulate one from a plan."""
    from veilfed.reports.evaluation import Evaluation

    check_plot_file(plot)
    results = read_or_run("evaluate", source, out, settings, model=model, by=by, seed=seed)
    show(results, as_json)
    if plot and results["kind"] != "evaluation":
        raise VeilfedError(f"{source} holds no evaluation, so there is no calibration to plot.")
    write_plot(Evaluation(results, out or source), plot)
