"""A sweep's plots, and its results as a notebook shows them."""

import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veilfed.display import Block, Shown
from veilfed.errors import VeilfedError
from veilfed.reports.summary import RunResult
from veilfed.sweeps.grid import describe
from veilfed.sweeps.results import CONFIDENCE, interval, mean_of, results_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EPSILON = "privacy.epsilon"
# More lines than this cannot be told apart.
MAX_PLOTTED_ROWS = 40
_FILES = {
    "results": ("png",),
    "curves": ("png",),
    "epsilon": ("svg", "pdf"),
    "calibration": ("svg",),
}

Results = Mapping[str, Any]
Draw = Callable[[Any, list[Results], Results], None]


class SweepResults(Shown, RunResult):
    """What `results.json` holds."""

    _marker = "sweep.json", "id"

    def plot(self, name: str | None = None) -> "Figure":
        """One of "epsilon", "results", "curves" and "calibration"; by default the first it has."""
        names = list(_plots_of(self))
        if name is not None and name not in names:
            raise VeilfedError(f"This sweep has no plot {name!r}. Choose from {', '.join(names)}.")
        return _figure(self, name or names[0])

    def _blocks(self) -> list[Block]:
        failed = [run["error"] for row in self["rows"] for run in row["runs"] if "error" in run]
        first = [f"The first run to fail: {error}" for error in failed[:1]]
        return [*results_tables(self), *first, f"Results are in {self._last_place()}"]


def write_plots(folder: Path, results: Results) -> None:
    from veilfed.reports.figures import save

    for name, forms in _FILES.items():
        figure = _figure(results, name) if name in _plots_of(results) else None
        for path in (folder / f"{name}.{form}" for form in forms):
            if figure:
                save(figure, path)
            else:  # it would be of other rows, from before the sweep was resumed
                path.unlink(missing_ok=True)


def _rows(results: Results) -> list[Results]:
    return [row for row in results["rows"] if row["result"]][:MAX_PLOTTED_ROWS]


def _plots_of(results: Results) -> dict[str, tuple[Draw, float, float]]:
    """Each with its width and height."""
    rows, plots = _rows(results), dict[str, tuple[Draw, float, float]]()
    height = 1.4 + 0.4 * len(rows)
    if len({_epsilon(row) for row in rows} - {None}) > 1:
        plots["epsilon"] = _draw_by_epsilon, 8, 4
    plots["results"] = _draw_intervals, 10, height
    plots["curves"] = _draw_curves, 10, max(4.5, height)
    if any(map(_calibration, rows)):
        plots["calibration"] = _draw_calibration, 8, max(4.5, height)
    return plots


def _figure(results: Results, name: str) -> "Figure":
    from veilfed.reports.figures import drawing

    draw, width, height = _plots_of(results)[name]
    with drawing(width, height) as figure:
        draw(figure, _rows(results), results)
    return figure


def _epsilon(row: Results) -> float | None:
    """None where it was not varied, or the row has no privacy."""
    return row["settings"].get(EPSILON) if row["epsilon"] is not None else None


def _draw_by_epsilon(figure: Any, rows: list[Results], results: Results) -> None:
    """A line for each combination of the other settings. Rows without privacy are level."""
    series: dict[str, list[Results]] = {}
    for row in rows:
        others = describe({key: value for key, value in row["settings"].items() if key != EPSILON})
        name = ", ".join(filter(None, (row["baseline"], others))) or "federated"
        series.setdefault(name, []).append(row)
    axes, lines = figure.subplots(), []
    for at, own in enumerate(series.values()):
        points = sorted((epsilon, row["result"]) for row in own if (epsilon := _epsilon(row)))
        if not points:
            lines.append(axes.axhline(own[0]["result"]["mean"], color=f"C{at}", linestyle=":"))
            continue
        means, margins = ([found[key] or 0 for _, found in points] for key in ("mean", "margin"))
        style = {"fmt": "s--" if own[0]["baseline"] else "o-", "color": f"C{at}", "capsize": 3}
        lines.append(axes.errorbar([epsilon for epsilon, _ in points], means, margins, **style))
    ticks = sorted({epsilon for row in rows if (epsilon := _epsilon(row))})
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    metric = results["metric"].replace("_", " ")
    axes.set(xlabel="epsilon", ylabel=f"{results['records']} {metric}, {CONFIDENCE:.0%} interval")
    labels = [_label({"name": name}) for name in series]
    figure.legend(lines, labels, loc="outside right upper", frameon=False)


def _calibration(row: Results) -> list[dict[str, float]]:
    """The mean over the seeds, group by group."""
    each = [run["calibration"] for run in row["runs"] if "calibration" in run]
    alike = [points for points in each if len(points) == max(map(len, each))]
    return [mean_of(points) for points in zip(*alike, strict=True)]


def _draw_calibration(figure: Any, rows: list[Results], results: Results) -> None:
    from veilfed.reports.figures import draw_calibration

    rows = [row for row in rows if _calibration(row)]
    lines = draw_calibration(figure.subplots(), list(map(_calibration, rows)))
    figure.legend(lines, [_label(row) for row in rows], loc="outside right upper", frameon=False)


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
