"""A built-in study's result as tables: for reading, for a spreadsheet and for a paper."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from veilfed.display import TextTable
from veilfed.reports.estimates import WITHHELD, count, figure
from veilfed.reports.exports import spreadsheet_cell
from veilfed.reports.tables import evenly_spaced
from veilfed.text import printable

Row = Mapping[str, Any]

_REGRESSION = ("term", "estimate", "low", "high", "p")
# What a table has even when the study gives no figures.
HEADINGS = {
    "describe": ("column", "category", "statistic", "group", "estimate", "low", "high"),
    "crosstab": ("row", "column", "count", "percent", "low", "high"),
    "kaplan_meier": ("group", "time", "survival", "low", "high", "at_risk"),
    "glm": _REGRESSION,
    "cox": _REGRESSION,
}
MOST_TIMES = 12
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # At the start of a row, these would be read as arguments of the line break before it.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)


def headings(name: str, rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys([*HEADINGS[name], *(rows[0] if rows else ())]))


def readable_table(study: Row, found: Row) -> TextTable:
    """`study` is the plan's table, and `found` a result that has figures."""
    makers: dict[str, Callable[[Row, Row], TextTable]] = {
        "describe": _first_table,
        "crosstab": _cross_table,
        "kaplan_meier": _survival_table,
    }
    return makers.get(study["name"], _regression_table)(study, found)


def outcome_of_test(test: Row) -> str:
    degrees = f"{test['degrees']} degree{'s' * (test['degrees'] != 1)} of freedom"
    p = _p_value(test["p"])
    relation = p.replace("<", "< ") if p.startswith("<") else f"= {p}"
    return f"{test['name']}: {test['statistic']:.2f} on {degrees}, p {relation}."


def as_csv(name: str, rows: Sequence[Row]) -> str:
    output, keys = io.StringIO(), headings(name, rows)
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows([spreadsheet_cell(row.get(key)) for key in keys] for row in rows)
    return output.getvalue()


def as_latex(table: TextTable, notes: Iterable[str]) -> str:
    """A float that needs no package."""

    def escaped(text: str) -> str:
        return printable(text).translate(_LATEX)

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    sides = "".join("r" if table.is_figure(at) else "l" for at in range(len(table.headings)))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escaped(table.title)}}}",
        rf"\begin{{tabular}}{{{sides}}}",
        r"\hline",
        line(table.headings),
        r"\hline",
        *map(line, table.rows),
        r"\hline",
        r"\end{tabular}",
        rf"\par\smallskip{{\footnotesize {escaped(' '.join(notes))}\par}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _first_table(study: Row, found: Row) -> TextTable:
    rows, by = found["table"], study["by"]
    groups = [row["group"] for row in rows if row["column"] == rows[0]["column"]]
    groups = list(dict.fromkeys(groups))
    titles = [str(g) if not by or g == groups[-1] else f"{by} = {g}" for g in groups]
    cells = {(r["column"], r["category"], r["statistic"], r["group"]): r for r in rows}
    compared = groups[1:-1]
    lines = []
    for column, category, statistic in dict.fromkeys(key[:3] for key in cells):
        if statistic in ("smd", "percent", "percent missing"):
            continue
        own = [cells[column, category, statistic, group] for group in groups]
        label, shown = f"{column}, {statistic}", [_estimate(row) for row in own]
        if statistic == "count" and category is None:
            label, shown = "Count", [count(_interval(row)) for row in own]
        elif statistic not in ("count", "missing", "mean", "sd"):
            shown = list(map(_quantile, own))
        elif statistic in ("count", "missing"):
            percent = "percent" if statistic == "count" else "percent missing"
            label = f"{column} = {category}" if statistic == "count" else label
            shown = [
                _count_and_percent(row["estimate"], cells[column, category, percent, row["group"]])
                for row in own
            ]
        has_smd = statistic == "mean" or category is not None
        differences = (cells[column, category, "smd", g] if has_smd else None for g in compared)
        lines.append([label, *shown, *(_estimate(row) if row else "" for row in differences)])
    smds = ["smd"] if len(compared) == 1 else [f"smd of {group}" for group in compared]
    return TextTable(f"Description by {by}" if by else "Description", ["", *titles, *smds], lines)


def _cross_table(study: Row, found: Row) -> TextTable:
    lines: dict[str, list[str]] = {}
    for cell in found["table"]:
        shown = _count_and_percent(cell["count"], cell, "percent")
        lines.setdefault(str(cell["row"]), []).append(shown)
    titles = dict.fromkeys(f"{study['column']} = {cell['column']}" for cell in found["table"])
    rows = [[row, *cells] for row, cells in lines.items()]
    return TextTable(f"{study['column']} by {study['row']}", [study["row"], *titles], rows)


def _survival_table(study: Row, found: Row) -> TextTable:
    lines, title = [], f"Survival free of {study['event']}"
    times = sorted({row["time"] for row in found["table"]})
    times = times if study["times"] else evenly_spaced(times, MOST_TIMES)
    for group, rows in curves_of(found).items():
        # Each group at the same times, or at its last before them.
        places = np.searchsorted([row["time"] for row in rows], times, side="right") - 1
        shown = [rows[at] for at in np.unique(places[places >= 0])]
        title += ", at some of the times" * (len(shown) < len(rows) and "some" not in title)
        lines += [
            [str(group), f"{row['time']:.7g}", f"{row['at_risk']:.0f}", _estimate(row, "survival")]
            for row in shown
        ]
    return TextTable(title, [study["by"] or "", study["time"], "At risk", "Survival"], lines)


def _regression_table(study: Row, found: Row) -> TextTable:
    ratio, lines = found.get("ratio"), []
    for row in found["table"]:
        p = "" if row["p"] is None else _p_value(row["p"])
        as_ratio = [figure(_interval(row, "ratio", "ratio_"))] if ratio else []
        lines.append([row["term"], _estimate(row), *as_ratio, p])
    kinds = {"gaussian": "Linear", "binomial": "Logistic", "poisson": "Poisson", None: "Hazard"}
    title = f"{kinds[study.get('family')]} regression: {study['formula']}"
    return TextTable(
        title, ["Term", "Estimate", *([ratio.capitalize()] if ratio else []), "p"], lines
    )


def curves_of(found: Row) -> dict[Any, list[Row]]:
    curves: dict[Any, list[Row]] = {}
    for row in found["table"]:
        curves.setdefault(row["group"], []).append(row)
    return curves


def _interval(row: Row, key: str = "estimate", ends: str = "") -> Any:
    if row[key] is None:
        return None
    return {"value": row[key], "low": row[ends + "low"], "high": row[ends + "high"]}


def _estimate(row: Row, key: str = "estimate") -> str:
    return figure(_interval(row, key))


def _quantile(row: Row) -> str:
    """That of a column with few decimals is one of its values, and is written like them."""
    found = _interval(row)
    if found is None or any(value != round(value, 2) for value in found.values()):
        return figure(found)
    return "{value:.10g} [{low:.10g}, {high:.10g}]".format_map(found)


def _count_and_percent(counted: float, row: Row, key: str = "estimate") -> str:
    if row[key] is None:
        return f"{counted:.0f} ({WITHHELD})"
    return f"{counted:.0f} ({row[key]:.1f}% [{row['low']:.1f}, {row['high']:.1f}])"


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"
