"""`veilfed predict`."""

import csv
import io
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from veilfed.cli.options import Settings
from veilfed.errors import VeilfedError


def predict(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a model in one.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Records; no label is needed.")],
    plan: Annotated[
        Path | None, typer.Option(metavar="PLAN", help="The plan, for a factory's or a LoRA model.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="CSV", help="A new file, in place of standard output.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Predict with a trained model: one line of CSV for each record, in the file's order."""
    if settings and plan is None:
        raise VeilfedError("--set changes the plan that --plan names. Give that too.")
    if out is not None and out.exists():
        raise VeilfedError(f"{out} already exists. Choose a new name for the predictions.")

    import numpy as np

    from veilfed.data.images import image_files
    from veilfed.models import prediction
    from veilfed.plan.loading import load_plan, parse_overrides
    from veilfed.runs.files import write_atomically

    given = None if plan is None else load_plan(plan, parse_overrides(settings or []))
    columns = prediction.predict(run, file, given)
    if file.is_dir():
        names = [path.relative_to(file).as_posix() for path in image_files(file)]
        columns = {"file": np.array(names, dtype=object), **columns}
    if out is None:
        sys.stdout.write(as_csv(columns))
    else:
        write_atomically(out, as_csv(columns))


def as_csv(columns: Mapping[str, Iterable[object]]) -> str:
    """Safe to open in a spreadsheet, and to print."""
    from veilfed.audit.exports import spreadsheet_cell

    content = io.StringIO()
    rows = chain([columns], zip(*columns.values(), strict=True))
    csv.writer(content, lineterminator="\n").writerows(map(spreadsheet_cell, row) for row in rows)
    return content.getvalue()
