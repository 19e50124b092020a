"""A sweep's results as JSON, CSV and TensorBoard events."""

import csv
import importlib.util
import io
import shutil
import time
from pathlib import Path

from veilfed.agreement.files import write_atomically, write_json
from veilfed.errors import VeilfedError
from veilfed.reports.exports import spreadsheet_cell
from veilfed.sweeps.grid import describe
from veilfed.sweeps.plots import Results, write_plots

FORMAT_VERSION = 1


def write_results(folder: Path, results: Results, tensorboard: bool) -> None:
    write_json(folder / "results.json", {"version": FORMAT_VERSION, **results})
    write_atomically(folder / "results.csv", _csv(results))
    write_plots(folder, results)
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
