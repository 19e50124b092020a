"""A built-in study's result as a figure: a forest plot, survival curves, or panels of figures."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from veilfed.errors import VeilfedError
from veilfed.reports.estimates import figure as in_words
from veilfed.reports.figures import drawing
from veilfed.reports.study_tables import Row, curves_of, outcome_of_test
from veilfed.text import printable

MOST_LINES, MOST_PANELS, PANELS_ACROSS, MOST_LETTERS = 100, 24, 3, 40
_DASHES, _MARKERS = ("-", "--", "-.", ":"), "osD^v"


def study_plot(study: Row, found: Row) -> Figure:
    """`study` is the plan's table, and `found` a result that has figures."""
    plots = {"describe": _panels, "crosstab": _percentages, "kaplan_meier": _curves}
    return plots.get(study["name"], _forest)(study, found)


def _forest(study: Row, found: Row) -> Figure:
    rows = [row for row in found["table"] if row["estimate"] is not None]
    inputs = [r for r in rows if r["term"] != "Intercept" and not r["term"].startswith("site[")]
    rows, ratio = inputs or rows, found.get("ratio")
    if not 0 < len(rows) <= MOST_LINES:
        raise VeilfedError(
            f"A forest plot takes 1 to {MOST_LINES} terms, and there are {len(rows)}."
        )
    values = np.array([[row[key] for key in ("estimate", "low", "high")] for row in rows])
    values = np.exp(values.clip(-100, 100)) if ratio else values
    with drawing(7, 1 + 0.32 * len(rows)) as figure:
        axes = figure.subplots()
        _dots(axes, [row["term"] for row in rows], [values])
        axes.axvline(1 if ratio else 0, color="dimgrey", linestyle=":", zorder=0)
        axes.set_xlabel(f"{(ratio or 'estimate').capitalize()}, with its 95% interval")
        if ratio:
            axes.set_xscale("log")
            decades = math.log10(max(values.max(), 1) / min(values.min(), 1))
            if decades > 0.7:
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 3 else (1,)))
            else:
                axes.xaxis.set_major_locator(MaxNLocator(6))
            axes.set_xticks(_with_one(axes.get_xticks(), *axes.get_xlim()))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        beside = axes.secondary_yaxis("right")
        figures = [in_words({"value": at, "low": low, "high": high}) for at, low, high in values]
        beside.set_yticks(range(len(rows)), figures)
        beside.tick_params(length=0)
        beside.spines["right"].set_visible(False)
    return figure


def _with_one(ticks: np.ndarray, low: float, high: float) -> list[float]:
    """The line of no effect gets a label, with room around it."""
    room = math.log(high / low) / 12
    return [1, *(at for at in ticks if low <= at <= high and abs(math.log(at)) > room)]


def _curves(study: Row, found: Row) -> Figure:
    """Within a bin of noised counts the time of an event is not known, so those curves slope."""
    curves, steps = curves_of(found), not (found["noised"] or study["times"])
    with drawing(7, 4.2) as figure:
        axes, lines = figure.subplots(), []
        for at, rows in enumerate(curves.values()):
            times = [found["start"], *(row["time"] for row in rows)]
            survival, low, high = (
                [1, *(r[key] for r in rows)] for key in ("survival", "low", "high")
            )
            style = "steps-post" if steps else "default"
            lines += axes.plot(times, survival, linestyle=_DASHES[at % 4], drawstyle=style)
            shade = lines[-1].get_color()
            axes.fill_between(
                times,
                low,
                high,
                step="post" if steps else None,
                color=shade,
                alpha=0.2,
                linewidth=0,
            )
        axes.set(xlabel=_label(study["time"]), ylabel="Survival, with 95% bands", ylim=(0, 1.02))
        axes.set_xlim(left=found["start"])
        if study["by"]:
            axes.legend(lines, map(_label, curves), title=_label(study["by"]), frameon=False)
        if found["test"]:
            axes.set_title(outcome_of_test(found["test"]), fontsize=9, loc="left")
    return figure


def _percentages(study: Row, found: Row) -> Figure:
    cells = found["table"]
    rows, columns = (list(dict.fromkeys(cell[key] for cell in cells)) for key in ("row", "column"))
    series = _figures(cells, "percent").reshape(len(rows), len(columns), 3)
    with drawing(7, min(1.4 + 0.22 * len(cells), 20)) as figure:
        axes = figure.subplots()
        marks = _dots(axes, [f"{study['column']} = {column}" for column in columns], list(series))
        axes.set_xlabel(f"Percent within each {_label(study['row'])}, with its 95% interval")
        names = list(map(_label, rows))
        figure.legend(marks, names, title=_label(study["row"]), loc="outside right upper")
    return figure


def _panels(study: Row, found: Row) -> Figure:
    """For each column, its percentages or else its mean and quantiles."""
    unplotted = ("count", "sd", "smd", "missing", "percent missing")
    panels: dict[str, dict[object, list[Row]]] = {}
    for row in found["table"]:
        if row["statistic"] not in unplotted:
            panels.setdefault(row["column"], {}).setdefault(row["group"], []).append(row)
    if len(panels) > MOST_PANELS:
        raise VeilfedError(f"A plot has room for {MOST_PANELS} columns. Describe fewer at a time.")
    across = min(len(panels), PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    with drawing(1.2 + 3.2 * across, 2.6 * down) as figure:
        for at, (column, groups) in enumerate(panels.items()):
            axes, first = figure.add_subplot(down, across, at + 1), next(iter(groups.values()))
            is_number = first[0]["category"] is None
            labels = [row["statistic" if is_number else "category"] for row in first]
            marks = _dots(axes, labels, [_figures(rows, "estimate") for rows in groups.values()])
            axes.set_xlabel(_label(column) + ("" if is_number else ", percent"))
        if study["by"]:
            names = list(map(_label, groups))
            figure.legend(marks, names, title=_label(study["by"]), loc="outside right upper")
    return figure


def _figures(rows: Sequence[Row], key: str) -> np.ndarray:
    return np.array([[row[part] for part in (key, "low", "high")] for row in rows], np.float64)


def _dots(axes: Axes, labels: Sequence[object], series: Sequence[np.ndarray]) -> list[Line2D]:
    """Each series has a value and its two ends for each label. Returns a mark for each series."""
    marks: list[Line2D] = []
    for at, values in enumerate(series):
        heights = np.arange(len(labels)) + 0.7 * (at - (len(series) - 1) / 2) / len(series)
        marks += axes.plot(values[:, 0], heights, _MARKERS[at % len(_MARKERS)], markersize=4)
        axes.hlines(heights, values[:, 1], values[:, 2], color=marks[-1].get_color())
    axes.set_yticks(range(len(labels)), list(map(_label, labels)))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return marks


def _label(text: object) -> str:
    shown = printable(str(text))
    return shown if len(shown) <= MOST_LETTERS else shown[: MOST_LETTERS - 3] + "..."
