"""The expected widths of a regression's intervals, as a table of a forecast."""

from collections.abc import Sequence

from veilfed.display import TextTable
from veilfed.workloads.studies.regression.widths import Width


def widths_table(widths: Sequence[Width]) -> TextTable:
    rows: dict[str, dict[str, str]] = {}
    for width in widths:
        heading = f"{width.event_share:.0%} with an event" if width.event_share else "Margin"
        rows.setdefault(width.term, {"Term": width.term})[heading] = _cell(width)
    scale = "on the log scale" if widths[0].event_share else "in deviations of the residual"
    caption = (
        f"Half of each 95% interval {scale}, for one standard deviation of a number or against a "
        "first category, and its multiple of that without privacy. This is the best case: each "
        "declared unit has one complete row, columns are independent, categories equally common."
    )
    return TextTable.from_records("Expected intervals", list(rows.values()), caption)


def _cell(width: Width) -> str:
    if width.margin is None:
        return "no figure"
    return f"±{width.margin:.2g} ({width.margin / width.margin_without_privacy:.1f}x)"
