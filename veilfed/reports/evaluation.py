"""An evaluation's estimates as tables and as a calibration plot."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from veilfed.display import Block, Shown, TextTable
from veilfed.errors import VeilfedError
from veilfed.reports.estimates import closing_lines, count, figure, span
from veilfed.reports.summary import RunResult
from veilfed.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

MOST_PLOTTED_GROUPS = 10
_COUNTS = ("count", "events")

Results = Mapping[str, Any]


class Evaluation(Shown, RunResult):
    """What `read_results` gives for an evaluation."""

    @property
    def table(self) -> "DataFrame":
        """A row for each group and metric. A figure that is withheld is NaN."""
        import pandas as pd

        ends = ("value", "low", "high")
        rows = [
            [name, metric, *(found[end] if found else math.nan for end in ends)]
            for name, group in _groups(self)
            for metric, found in group.items()
            if metric not in ("group", "calibration")
        ]
        return pd.DataFrame(rows, columns=["group", "metric", "estimate", "low", "high"])

    def plot(self) -> "Figure":
        """The observed rate against the predicted risk, in the bins that hold enough records."""
        from veilfed.reports.figures import draw_calibration, drawing

        series = [
            (name, [_point(row) for row in _clear_bins(group)])
            for name, group in _groups(self)
            if _clear_bins(group)
        ][:MOST_PLOTTED_GROUPS]
        if not series:
            raise VeilfedError(
                "There is no calibration to plot: the model predicts no classes, or no bin has "
                "enough records."
            )
        with drawing(6.4 if self["by"] else 4.5, 4.5) as drawn:
            lines = draw_calibration(drawn.subplots(), [points for _, points in series])
            if self["by"]:
                names, title = [printable(name)[:30] for name, _ in series], printable(self["by"])
                drawn.legend(lines, names, title=title, loc="outside right upper", frameon=False)
        return drawn

    def _blocks(self) -> list[Block]:
        return [*evaluation_tables(self), *closing_lines(self)]


def evaluation_tables(results: Results) -> list[TextTable]:
    groups, by = _groups(results), results["by"] or ""
    rows = [
        [name, *((count if name in _COUNTS else figure)(group[name]) for _, group in groups)]
        for name in results["overall"]
        if name != "calibration"
    ]
    caption = ""
    if threshold := results.get("decision_threshold"):
        caption = f"The answer is yes from a chance of {threshold:.3g}."
    elif "observed_to_expected" in results["overall"]:
        caption = "There is no C-index, as it compares pairs of records. `simulate` gives one."
    tables = [TextTable("Evaluation", [by, *(name for name, _ in groups)], rows, caption)]
    bins = [
        [name, span(row), count(row["count"]), figure(row["predicted"]), figure(row["observed"])]
        for name, group in groups
        for row in _clear_bins(group)
    ]
    headings = [by, "chance", "count", "predicted", "observed"]
    return tables + [TextTable("Calibration", headings, bins)] * bool(bins)


def _groups(results: Results) -> list[tuple[str, Results]]:
    named = [("(missing)" if g["group"] is None else str(g["group"]), g) for g in results["groups"]]
    return [("(all)", results["overall"]), *named]


def _clear_bins(group: Results) -> list[Results]:
    return [row for row in group.get("calibration", []) if row["observed"]]


def _point(row: Results) -> dict[str, float]:
    observed = row["observed"]
    return observed | {"predicted": row["predicted"]["value"], "observed": observed["value"]}
