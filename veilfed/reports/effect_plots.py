"""An additive model's curves, and the reasons for one prediction, as figures."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from veilfed.reports.figures import drawing
from veilfed.text import printable, readable

MOST_PANELS, PANELS_A_ROW, MOST_LEVELS, MOST_OUTPUTS, MOST_REASONS = 12, 3, 12, 10, 20
LONGEST_LABEL = 24
RAISES, LOWERS = "#b3472b", "#1f5f99"

Fields = Mapping[str, Any]


def plot_curves(explanation: Fields) -> Figure:
    """The most important terms."""
    terms = explanation["terms"][:MOST_PANELS]
    columns = min(len(terms), PANELS_A_ROW)
    rows = math.ceil(len(terms) / columns)
    least = max(np.abs(list(term["effects"].values())).max() for term in terms) / 3
    with drawing(max(3.1 * columns, 4), 2.3 * rows + 0.4) as figure:
        for number, term in enumerate(terms, 1):
            axes = figure.add_subplot(rows, columns, number)
            draw = _draw_curve if term["curve_points"] else _draw_levels
            (_draw_pair if len(term["columns"]) > 1 else draw)(axes, term)
            title = _label(term["term"], 2 * LONGEST_LABEL) + " (not clear)" * (not term["clear"])
            axes.set_title(title, fontsize=10, color="black" if term["clear"] else "grey")
            if len(term["columns"]) == 1:  # or a small effect would look as large as any
                ends = (
                    [(0, -least), (0, least)] if term["curve_points"] else [(-least, 0), (least, 0)]
                )
                axes.update_datalim(ends, not term["curve_points"], bool(term["curve_points"]))
                axes.autoscale_view()
            axes.tick_params(labelsize=8)
        figure.suptitle(_label(f"Effects, in {explanation['scale']}", 80), fontsize=11)
        drawn = next((each for each in figure.axes if each.lines), None)
        if drawn and len(names := list(explanation["baseline"])[:MOST_OUTPUTS]) > 1:
            lines, labels = drawn.lines[: len(names)], list(map(_label, names))
            figure.legend(lines, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def plot_reasons(explanation: Fields) -> Figure:
    """Of several outputs, those for the highest."""
    record = explanation["record"]
    output, reasons = (
        max(record["total"], key=record["total"].get),
        record["reasons"][:MOST_REASONS],
    )
    effects = [reason["effect"][output] for reason in reasons]
    labels = [_label(f"{each['term']} = {readable(each['value'])}", 50) for each in reasons]
    scale = explanation["scale"] + f" of {output}" * (len(record["total"]) > 1)
    with drawing(6.5, 1 + 0.28 * len(reasons)) as figure:
        axes = figure.subplots()
        axes.barh(
            range(len(effects)), effects, color=[RAISES if e > 0 else LOWERS for e in effects]
        )
        axes.set_yticks(range(len(labels)), labels)
        axes.invert_yaxis()
        axes.axvline(0, color="dimgrey", linewidth=0.8)
        axes.set_xlabel(_label(f"Against the average record, in {scale}", 80))
    return figure


def _draw_curve(axes: Axes, term: Fields) -> None:
    points = term["curve_points"]
    values = term["value"][:points]
    for effects in list(term["effects"].values())[:MOST_OUTPUTS]:
        axes.plot(values, effects[:points], ".-", markersize=3, linewidth=1.2)
    axes.axhline(0, color="lightgrey", linewidth=0.8, zorder=0)
    if term["log"]:
        axes.set_xscale("log" if values[0] > 0 else "symlog")
        axes.set_xlim(values[0], values[-1])
        axes.locator_params(axis="x", numticks=4)
        axes.xaxis.set_major_formatter(lambda value, _: readable(float(value)))
        axes.xaxis.set_minor_formatter("")
    else:
        axes.locator_params(axis="x", nbins=4)
    if len(term["value"]) > points and len(term["effects"]) == 1:
        (effects,) = term["effects"].values()
        axes.set_xlabel(f"missing: {effects[-1]:+.3g}", fontsize=8)


def _draw_levels(axes: Axes, term: Fields) -> None:
    """The commonest."""
    levels = np.sort(np.argsort(term["records"])[-MOST_LEVELS:])
    for effects in list(term["effects"].values())[:MOST_OUTPUTS]:
        axes.plot(np.take(effects, levels), range(len(levels)), "o", markersize=4)
    axes.axvline(0, color="lightgrey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(levels)), [_label(readable(term["value"][at])) for at in levels])
    axes.set_ylim(len(levels) - 0.5, -0.5)


def _draw_pair(axes: Axes, term: Fields) -> None:
    """Of several outputs, the last."""
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*term["value"], strict=True))
    table = np.zeros((len(rows), len(columns)))
    *_, effects = term["effects"].values()
    for (row, column), effect in zip(term["value"], effects, strict=True):
        table[rows.index(row), columns.index(column)] = effect
    most = float(np.abs(table).max()) or 1.0
    image = axes.imshow(table, cmap="RdBu_r", vmin=-most, vmax=most, origin="lower", aspect="auto")
    for axis, values, name in zip(
        (axes.yaxis, axes.xaxis), (rows, columns), term["columns"], strict=True
    ):
        ticks = range(0, len(values), math.ceil(len(values) / 5))
        axis.set_ticks(ticks, [_label(readable(values[at]), 10) for at in ticks])
        axis.set_label_text(_label(name), fontsize=8)
    axes.figure.colorbar(image).ax.tick_params(labelsize=8)


def _label(text: str, longest: int = LONGEST_LABEL) -> str:
    return printable(text if len(text) <= longest else text[: longest - 1] + "…")
