"""`veilfed stats`, `evaluate` and `study`, and showing their estimates."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

import veilfed
from veilfed.cli.options import Seed, Settings, overrides
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError

Source = Annotated[
    Path,
    typer.Argument(metavar="PLAN|DIR", help="A plan to simulate, or a finished run to read."),
]
NewFolder = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="With a plan: a new folder for the run.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print every estimate as JSON.")]

WITHHELD = "too few"


def _read_or_run(
    function: str, source: Path, out: Path | None, settings: Settings, **options: Any
) -> Mapping[str, Any]:
    """`function` names the one that simulates a plan. Only a folder can take the option `plan`."""
    plan = options.pop("plan", None)
    if source.is_dir():
        if out or settings or any(option is not None for option in options.values()):
            raise VeilfedError(
                f"{source} is a folder, which is only read. Other options need a plan."
            )
        return veilfed.read_results(source, plan)
    if not source.exists():
        raise VeilfedError(f"There is no plan or run folder {source}.")
    if out is None or plan:
        raise VeilfedError(
            "A plan is run into a new folder. Add --out DIR. --plan is for reading one."
        )
    return getattr(veilfed, function)(source, out, overrides=overrides(settings), **options)


def show(results: Mapping[str, Any], as_json: bool) -> None:
    from veilfed.reports.description import privacy_line

    if as_json:
        print(json.dumps(results, indent=2))
        return
    kinds = {"statistics": _show_statistics, "evaluation": _show_evaluation, "study": _show_study}
    kinds[results["kind"]](results)
    where = "simulated sites" if results["simulated"] else "sites"
    lines = [
        f"Counted {results['unit']}s at {results['sites_counted']} of {results['sites']} {where}."
    ]
    if results["epsilon"] is None:
        lines.append("Privacy: none. This run added no noise.")
    else:
        lines.append(privacy_line(results["simulated"], results["epsilon"], results["delta"]))
    if results["epsilon"] is not None and "confidence" in results:
        lines.append(f"Brackets hold {results['confidence']:.0%} intervals for the noise.")
    console.print(text("\n".join(lines)))


def _show_study(results: Mapping[str, Any]) -> None:
    if results["result"] is None:
        raise VeilfedError(
            "veilfed loads no code because a run folder names it. Add --plan PLAN for the study's "
            "result, or --json for its sums alone."
        )
    console.print(text(json.dumps(results["result"], indent=2, ensure_ascii=False)))


def _show_statistics(results: Mapping[str, Any]) -> None:
    rows = [("(all)", "count", _count(results["count"]))]
    for name, column in results["columns"].items():
        lines = [(row["category"], _count(row["count"])) for row in column.get("counts", [])]
        if "mean" in column:
            lines.append(("mean", _figure(column["mean"])))
            lines += [
                (f"{100 * row['share']:g}% quantile", _figure(row["quantile"]))
                for row in column["quantiles"]
            ]
            lines += [(_span(row), _count(row["count"])) for row in column["histogram"]]
        lines.append(("(missing)", _count(column["missing"])))
        rows += [("" if at else name, *line) for at, line in enumerate(lines)]
    _print_table(["Column", "Statistic", "Estimate"], rows)


def _show_evaluation(results: Mapping[str, Any]) -> None:
    overall = results["overall"]
    metrics = [name for name in overall if name not in ("count", "calibration")]
    groups = [("(all)", overall)]
    groups += [("(missing)" if g["group"] is None else g["group"], g) for g in results["groups"]]
    _print_table(
        [results["by"] or "", "count", *metrics],
        [(name, _count(g["count"]), *(_figure(g[m]) for m in metrics)) for name, g in groups],
    )
    calibration = [
        (name, _span(row), _count(row["count"]), *map(_figure, (row["predicted"], row["observed"])))
        for name, group in groups
        for row in group.get("calibration", [])
        if row["observed"]
    ]
    if calibration:
        _print_table([results["by"] or "", "chance", "count", "predicted", "observed"], calibration)


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    console.print(table, "", sep="")


def _span(row: Mapping[str, Any]) -> str:
    return f"{row['from']:.6g} to {row['to']:.6g}"


def _count(estimate: Mapping[str, float]) -> str:
    return _with_interval(estimate, decimals=0)


def _figure(estimate: Mapping[str, float] | None) -> str:
    """As many decimals as the interval's width warrants."""
    if estimate is None:
        return WITHHELD
    precision = (estimate["high"] - estimate["low"]) or abs(estimate["value"]) / 100 or 1
    return _with_interval(estimate, max(0, 1 - math.floor(math.log10(precision))))


def _with_interval(estimate: Mapping[str, float], decimals: int) -> str:
    value, low, high = (f"{estimate[key]:.{decimals}f}" for key in ("value", "low", "high"))
    return value if low == high else f"{value} [{low}, {high}]"


def stats(
    source: Source,
    out: NewFolder = None,
    seed: Seed = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Read a run's private counts, means and quantiles, or simulate one from a plan."""
    show(_read_or_run("statistics", source, out, settings, seed=seed), as_json)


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
    show(_read_or_run("evaluate", source, out, settings, model=model, by=by, seed=seed), as_json)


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
    show(_read_or_run("run_study", source, out, settings, plan=plan, seed=seed), as_json)
