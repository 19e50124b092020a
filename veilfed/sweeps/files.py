"""A sweep's results as JSON, CSV, plots and TensorBoard events."""

import csv
import importlib.util
import io
import shutil
import textwrap
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veilfed.agreement.files import write_atomically, write_json
from veilfed.errors import VeilfedError
from veilfed.reports.exports import spreadsheet_cell
from veilfed.sweeps.grid import describe
from veilfed.sweeps.results import CONFIDENCE, interval

FORMAT_VERSION = 1
# More lines than this cannot be told apart.
MAX_PLOTTED_ROWS = 40

Results = Mapping[str, Any]


def write_results(folder: Path, results: Results, tensorboard: bool) -> None:
    write_json(folder / "results.json", {"version": FORMAT_VERSION, **results})
    write_atomically(folder / "results.csv", _csv(results))
    # A glyph that the font lacks is drawn as a box, which needs no warning besides.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        _plot(folder, results)
    if tensorboard:
        _write_events(folder / "tensorboard", results)


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise VeilfedError("TensorBoard is not installed: pip install 'veilfed[tensorboard]'.")


def _csv(results: Results) -> str:
    """One line for each row and seed."""
    lines = [
        {
            "setting": row["name"],
            **{
                key: value if isinstance(value, int | float) else str(value)
                for key, value in row["settings"].items()
            },
            "seed": run["seed"],
            "tuned": describe(run["tuned"]),
            **run.get("metrics", {}),
            **{key: run.get(key) for key in ("epsilon", "ended_early", "error", "folders")},
        }
        for row in results["rows"]
        for run in row["runs"]
    ]
    headings = list(dict.fromkeys(key for line in lines for key in line))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for cells in [headings, *([line.get(key) for key in headings] for line in lines)]:
        writer.writerow(map(spreadsheet_cell, cells))
    return output.getvalue()


def _plot(folder: Path, results: Results) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in results["rows"] if row["result"]][:MAX_PLOTTED_ROWS]
    height = 1.4 + 0.4 * len(rows)
    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style):  # type: ignore[arg-type]
        for name, size, draw in (
            ("results.png", (10, height), _draw_intervals),
            ("curves.png", (10, max(4.5, height)), _draw_curves),
        ):
            figure, image = Figure(figsize=size, layout="constrained"), io.BytesIO()
            draw(figure, rows, results)
            figure.savefig(image, format="png", dpi=120)
            write_atomically(folder / name, image.getvalue())


def _label(row: Results) -> str:
    return textwrap.fill(row["name"], 44, max_lines=2)


def _draw_intervals(figure: Any, rows: list[Results], results: Results) -> None:
    metric = results["metric"].replace("_", " ")
    left, right = figure.subplots(1, 2, sharey=True)
    for at, row in enumerate(rows):
        colour = "dimgrey" if row["baseline"] else "C0"
        for axes, found in ((left, row["result"]), (right, row["difference"])):
            if found:
                axes.errorbar(
                    found["mean"], at, xerr=found["margin"], fmt="o", color=colour, capsize=3
                )
    left.set_yticks(range(len(rows)), [_label(row) for row in rows])
    left.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    left.set_xlabel(f"{results['records']} {metric}, {CONFIDENCE:.0%} interval")
    right.axvline(0, color="black", linewidth=0.8)
    right.set_xlabel("difference from the first row, paired by seed")


def _draw_curves(figure: Any, rows: list[Results], results: Results) -> None:
    # Only the common test records are scored round by round.
    metric = results["metric"].rpartition("_mean_")[2].rpartition("_worst_")[2]
    axes, lines = figure.subplots(), []
    for at, row in enumerate(rows):
        by_round: dict[float, list[float]] = {}
        for point in (point for run in row["runs"] for point in run.get("curve", ())):
            if metric in point:
                by_round.setdefault(point["round"], []).append(point[metric])
        rounds = sorted(by_round)
        means = [interval(by_round[number])["mean"] for number in rounds]
        style = ":" if row["baseline"] else ("-", "--", "-.")[at // 10 % 3]
        lines += axes.plot(rounds, means, linestyle=style, marker="o" if len(rounds) == 1 else "")
        ends = ([end(by_round[number]) for number in rounds] for end in (min, max))
        axes.fill_between(rounds, *ends, color=lines[-1].get_color(), alpha=0.12, linewidth=0)
    axes.set(xlabel="round", ylabel=f"{results['records']} {metric.replace('_', ' ')}")
    axes.set_title("Mean over seeds, shaded from the lowest to the highest", fontsize="medium")
    axes.locator_params(axis="x", integer=True)
    figure.legend(lines, [_label(row) for row in rows], loc="outside right upper", frameon=False)


def _write_events(folder: Path, results: Results) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    # A resumed sweep writes them all again, and TensorBoard would show both sets.
    shutil.rmtree(folder, ignore_errors=True)
    for number, row in enumerate(results["rows"], 1):
        safe = "".join(
            c if c.isascii() and (c.isalnum() or c in "=.-") else "_" for c in row["name"]
        )
        for run in row["runs"]:
            writer = EventFileWriter(str(folder / f"{number}-{safe[:80]}-seed{run['seed']}"))
            for point in run.get("curve", ()):
                values = [
                    Summary.Value(tag=f"{results['records']}/{name}", simple_value=value)
                    for name, value in point.items()
                    if name != "round"
                ]
                step = int(point["round"])
                writer.add_event(
                    Event(wall_time=time.time(), step=step, summary=Summary(value=values))
                )
            writer.close()
