"""What the commands for studies share: reading or running one, and printing estimates."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

import veilfed
from veilfed.cli.options import Settings, overrides
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError
from veilfed.reports.estimates import closing_lines

Source = Annotated[
    Path,
    typer.Argument(metavar="PLAN|DIR", help="A plan to simulate, or a finished run to read."),
]
NewFolder = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="With a plan: a new folder for the run.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print every estimate as JSON.")]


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
    from veilfed.agreement.run_folder import RunFolder

    RunFolder(out).check_unused()
    return getattr(veilfed, function)(source, out, overrides=overrides(settings), **options)


def show(results: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results, indent=2))
        return
    _DISPLAYS[results["kind"]](results)
    console.print(text("\n".join(closing_lines(results))))


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    console.print(table, "", sep="")
