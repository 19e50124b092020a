"""`veilfed evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.estimates import AsJson, NewFolder, Source, read_finished, require_out, show
from veilfed.cli.options import Seed, Settings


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
    if source.is_dir():
        return show(read_finished(source, out, model, by, seed, settings), as_json)
    out = require_out(source, out)

    from veilfed.experiments.statistics import evaluate as run
    from veilfed.plan.loading import parse_overrides

    overrides = parse_overrides(settings or [])
    show(run(source, out, model=model, by=by, seed=seed, overrides=overrides), as_json)
