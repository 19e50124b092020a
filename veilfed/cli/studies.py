"""`veilfed stats` and `veilfed study`, and showing their estimates."""

import json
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
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError


@displays("study")
def _show_study(results: Mapping[str, Any]) -> None:
    if results["result"] is None:
        raise VeilfedError(
            "veilfed loads no code because a run folder names it. Add --plan PLAN for the study's "
            "result, or --json for its sums alone."
        )
    console.print(text(json.dumps(results["result"], indent=2, ensure_ascii=False)))


@displays("statistics")
def _show_statistics(results: Mapping[str, Any]) -> None:
    rows = [("(all)", "count", count(results["count"]))]
    for name, column in results["columns"].items():
        lines = [(row["category"], count(row["count"])) for row in column.get("counts", [])]
        if "mean" in column:
            lines.append(("mean", figure(column["mean"])))
            lines += [
                (f"{100 * row['share']:g}% quantile", figure(row["quantile"]))
                for row in column["quantiles"]
            ]
            lines += [(span(row), count(row["count"])) for row in column["histogram"]]
        lines.append(("(missing)", count(column["missing"])))
        rows += [("" if at else name, *line) for at, line in enumerate(lines)]
    print_rows(["Column", "Statistic", "Estimate"], rows)


def stats(
    source: Source,
    out: NewFolder = None,
    seed: Seed = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Read a run's private counts, means and quantiles, or simulate one from a plan."""
    show(read_or_run("statistics", source, out, settings, seed=seed), as_json)


def study(
    source: Source,
    out: NewFolder = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With a run: the plan beside its code.")
    ] = None,
    seed: Seed = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Read the result of a study of your own, or simulate one from a plan."""
    show(read_or_run("run_study", source, out, settings, plan=plan, seed=seed), as_json)
