"""`veilfed evaluate`, and showing its estimates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from veilfed.cli.estimates import (
    AsJson,
    NewFolder,
    Source,
    count,
    displays,
    figure,
    print_rows,
    read_or_run,
    show,
    span,
)
from veilfed.cli.options import Seed, Settings


@displays("evaluation")
def _show_evaluation(results: Mapping[str, Any]) -> None:
    overall = results["overall"]
    metrics = [name for name in overall if name not in ("count", "calibration")]
    groups = [("(all)", overall)]
    groups += [("(missing)" if g["group"] is None else g["group"], g) for g in results["groups"]]
    print_rows(
        [results["by"] or "", "count", *metrics],
        [(name, count(g["count"]), *(figure(g[m]) for m in metrics)) for name, g in groups],
    )
    calibration = [
        (name, span(row), count(row["count"]), *map(figure, (row["predicted"], row["observed"])))
        for name, group in groups
        for row in group.get("calibration", [])
        if row["observed"]
    ]
    if calibration:
        print_rows([results["by"] or "", "chance", "count", "predicted", "observed"], calibration)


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
    seed: Seed = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Read a run's private accuracy, AUC and calibration, or simulate one from a plan."""
    show(read_or_run("evaluate", source, out, settings, model=model, by=by, seed=seed), as_json)
