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
    displays,
    print_rows,
    read_or_run,
    show,
)
from veilfed.cli.options import Seed, Settings
from veilfed.cli.terminal import check_plot_file, console, errors, text, write_plot
from veilfed.errors import VeilfedError
from veilfed.reports.estimates import count, figure, span
from veilfed.text import printable


@displays("study")
def _show_study(results: Mapping[str, Any]) -> None:
    if "study" in results:
        from veilfed.cli.tables import print_table
        from veilfed.reports.study_result import StudyResult

        found = StudyResult(results, Path())
        if not found.declined:
            print_table(found.readable())
        console.print(text("\n".join(map(printable, found.sentences()))))
        return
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
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a built-in study's figures here.")
    ] = None,
    latex: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write its table here, for a paper.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it in this SVG, PDF or PNG file.")
    ] = None,
    seed: Seed = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Read a first table, a regression, survival curves or your own study, or simulate one."""
    check_plot_file(plot)
    files = [path for path in (csv, latex, plot) if path]
    for path in files:
        if path.exists() or files.count(path) > 1:
            raise VeilfedError(f"{path} is taken. Choose a new name, so that nothing is lost.")
    results = read_or_run("run_study", source, out, settings, plan=plan, seed=seed)
    show(results, as_json)
    if files:
        from veilfed.reports.study_result import StudyResult

        found = StudyResult(results, out or source)
        for target, write in ((csv, found.to_csv), (latex, found.to_latex)):
            if target:
                target.parent.mkdir(parents=True, exist_ok=True)
                write(target)
                errors.print(text(f"Wrote {target}"))
        write_plot(found, plot)
