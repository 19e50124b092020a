"""What the commands for studies share: reading or running one, and printing estimates."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

import veilfed
from veilfed.cli.options import Settings, overrides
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

Display = Callable[[Mapping[str, Any]], None]
_DISPLAYS: dict[str, Display] = {}


def displays(kind: str) -> Callable[[Display], Display]:
    """Marks what prints results of this kind, whichever command has read them."""
    return lambda display: _DISPLAYS.setdefault(kind, display)


def read_or_run(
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
    _DISPLAYS[results["kind"]](results)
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


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    console.print(table, "", sep="")


def span(row: Mapping[str, Any]) -> str:
    return f"{row['from']:.6g} to {row['to']:.6g}"


def count(estimate: Mapping[str, float]) -> str:
    return _with_interval(estimate, decimals=0)


def figure(estimate: Mapping[str, float] | None) -> str:
    """As many decimals as the interval's width warrants."""
    if estimate is None:
        return WITHHELD
    precision = (estimate["high"] - estimate["low"]) or abs(estimate["value"]) / 100 or 1
    return _with_interval(estimate, max(0, 1 - math.floor(math.log10(precision))))


def _with_interval(estimate: Mapping[str, float], decimals: int) -> str:
    value, low, high = (f"{estimate[key]:.{decimals}f}" for key in ("value", "low", "high"))
    return value if low == high else f"{value} [{low}, {high}]"
