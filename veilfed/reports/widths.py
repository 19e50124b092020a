"""The expected widths of a study's intervals, as a table of a forecast."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from veilfed.agreement.terms import RunTerms
from veilfed.display import TextTable
from veilfed.workloads.pacing import MadeUp
from veilfed.workloads.studies.columns import made_up_records
from veilfed.workloads.studies.regression.widths import Width
from veilfed.workloads.unmasked import UnmaskedStudy

MOST_ROWS = 200_000


def widths_table(widths: Sequence[Width], where: str | None) -> TextTable:
    rows: dict[str, dict[str, str]] = {}
    for width in widths:
        heading = f"{width.event_share:.0%} with an event" if width.event_share else "Margin"
        rows.setdefault(width.term, {"Term": width.term})[heading] = _cell(width)
    scale = "on the log scale" if widths[0].event_share else "in deviations of the residual"
    caption = (
        f"Half of each 95% interval {scale}, for one standard deviation of a number or against a "
        "first category, and its multiple of that without privacy. " + _best_case(where)
    )
    return TextTable.from_records("Expected intervals", list(rows.values()), caption)


def margins_table(terms: RunTerms, where: str | None) -> TextTable:
    """For a study that describes: the study itself, run on made-up records."""
    scale = min(1, MOST_ROWS / sum(terms.sizes.values()))
    made_up = MadeUp(made_up_records(terms.plan.task), None)
    sites = {site: made_up.units(math.ceil(scale * size)) for site, size in terms.sizes.items()}
    unfiltered = terms.plan.with_values("study", where=None)
    table = UnmaskedStudy(unfiltered, terms.sizes).result(sites, seed=0)["table"]
    margins: dict[str, list[float]] = defaultdict(list)
    spreads = {
        (r["column"], r["group"]): r["estimate"] for r in table if r.get("statistic") == "sd"
    }
    for row in (row for row in table if row["low"] is not None):
        margin, statistic = (row["high"] - row["low"]) / 2, row.get("statistic", "percent")
        if "survival" in row:
            margins["A share that survives, in percentage points"].append(100 * margin)
        elif statistic == "percent":
            margins["A percentage, in points"].append(margin)
        elif statistic == "mean" and (spread := spreads.get((row["column"], row["group"]))):
            margins["A mean, in standard deviations"].append(margin / spread)
    rows = [[name, f"±{median(each):.2g}", f"±{max(each):.2g}"] for name, each in margins.items()]
    caption = f"Half of a 95% interval. {_best_case(where)}"
    caption += f" These are for {MOST_ROWS:,} records, and yours are narrower." * (scale < 1)
    rows = rows or [["Any", "no figure", "no figure"]]
    return TextTable("Expected intervals", ["Figure", "Usual", "Widest"], rows, caption)


def _best_case(where: str | None) -> str:
    return (
        "This is the best case: each declared unit has one complete row, columns are independent, "
        "and categories equally common."
    ) + " The filter is not counted: for a subgroup, forecast with its expected sizes." * bool(
        where
    )


def _cell(width: Width) -> str:
    if width.margin is None:
        return "no figure"
    return f"±{width.margin:.2g} ({width.margin / width.margin_without_privacy:.1f}x)"
