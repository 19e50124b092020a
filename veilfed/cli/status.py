"""`veilfed status`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from veilfed.cli.service import HomeOption, ProxyOption, quiet_grpc
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError


def status(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A run folder. By default, the home.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    probe: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also ask the coordinator's gRPC health service."),
    ] = None,
    proxy: ProxyOption = None,
    home: HomeOption = None,
) -> None:
    """Show the round, who is connected and the budget."""
    from veilfed.deployment.status import status as read_status

    found = read_status(folder or home)
    if probe is not None:
        quiet_grpc()
        from veilfed.deployment.connection import is_serving

        if "run" not in found:
            raise VeilfedError("--probe needs a run's folder, for its roster. Name one.")
        found["serving"] = is_serving(found["folder"], probe, proxy, home)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        console.print(text("\n".join(_run_lines(found) if "run" in found else _home_lines(found))))
    if found.get("serving") is False:
        raise VeilfedError(f"No coordinator of this run is serving at {probe}.")


def _home_lines(home: dict[str, Any]) -> Iterator[str]:
    from veilfed.reports.tables import room_in_words

    yield f"{home['name']}, in {home['home']}; keys expire on {home['keys_expire']}"
    if "budget" not in home:
        yield "No lifetime account here. Use `veilfed runs`, or name a run's folder."
        return
    yield f"Lifetime budget: {_amount(home['budget'])}. Left: {_amount(home['left'])}."
    yield room_in_words(home["runs_left_at_epsilon_1"])
    for group, left in home["groups"].items():
        yield f"  Left for {group}: {_amount(left)}"
    if home["released_without_privacy"]:
        yield "A run without privacy has released results, which no budget describes."
    if home["mixed_units"]:
        yield home["mixed_units"]
    yield "Least accepted: " + ", ".join(f"{key} {least}" for key, least in home["policy"].items())
    for run in home["runs"]:
        yield ""
        yield from _run_lines(run)
        yield f"  Charged: {_amount(run['charged']) if run['charged'] else 'nothing'}"
        if run["overruns"]:
            yield f"  Answers that came late, and so can tell of records: {run['overruns']:,}"


def _run_lines(run: dict[str, Any]) -> Iterator[str]:
    from veilfed.text import count, rounded_up

    progress = f", round {run['round']} of {run['rounds']}" if "round" in run else ""
    # A finished study may have needed fewer rounds than its plan allows.
    yield f"Run {run['run'][:16]}: {run['state']}{progress * (run['state'] != 'finished')}"
    if run["state"] in ("running", "waiting"):
        yield f"  Connected: {', '.join(run.get('connected', ())) or 'nobody'}"
    for key, title in (("waiting_for", "Waiting for"), ("withdrawn", "Withdrawn")):
        if run.get(key):
            yield f"  {title}: {', '.join(run[key])}"
    if interval := run.get("validation_interval"):
        rounds = sorted({interval["first_round"], interval["last_round"]})
        yield (
            f"  Accuracy at {count(interval['sites'], 'site')} after round "
            f"{' to '.join(map(str, rounds))}: {run['validation_accuracy']:.1%} "
            f"(95% interval {interval['low']:.1%} to {interval['high']:.1%})"
        )
    if "test" in run:
        yield "  Test: " + ", ".join(f"{name} {value:.4g}" for name, value in run["test"].items())
    for name, site in run.get("sites", {}).items():
        spent = "no privacy"
        if site["epsilon"] is not None:
            spent = f"epsilon {rounded_up(site['epsilon'])} of {site['epsilon_limit']:g}"
        yield f"  {name}: {spent}, {site['releases']} releases"
        if "notice" in site:
            yield f"    {site['notice']}"
    if "folder" in run:
        yield f"  Folder: {run['folder']}"
    if run.get("serving"):
        yield "  Health: serving"


def _amount(budget: dict[str, float]) -> str:
    return f"epsilon {budget['epsilon']:g}, delta {budget['delta']:g}"
