"""A study's estimates as text, and the sentences that close its results."""

import math
from collections.abc import Mapping
from typing import Any

from veilfed.text import listed

WITHHELD = "too few"


def span(row: Mapping[str, Any]) -> str:
    return f"{row['from']:.6g} to {row['to']:.6g}"


def count(estimate: Mapping[str, float]) -> str:
    return _with_interval(estimate, decimals=0)


def figure(estimate: Mapping[str, float] | None) -> str:
    """As many decimals as the interval's width warrants."""
    if estimate is None:
        return WITHHELD
    precision = abs(estimate["high"] - estimate["low"]) or abs(estimate["value"]) / 100 or 1
    if max(abs(estimate["low"]), abs(estimate["high"])) >= 1e12:
        return "{value:.3g} [{low:.3g}, {high:.3g}]".format_map(estimate)
    return _with_interval(estimate, max(0, 1 - math.floor(math.log10(precision))))


def _with_interval(estimate: Mapping[str, float], decimals: int) -> str:
    value, low, high = (f"{estimate[key]:z.{decimals}f}" for key in ("value", "low", "high"))
    return value if low == high else f"{value} [{low}, {high}]"


def closing_lines(results: Mapping[str, Any]) -> list[str]:
    """Who was counted, and at what privacy."""
    from veilfed.reports.description import privacy_line

    where = "simulated sites" if results["simulated"] else "sites"
    lines = [
        f"Counted {results['unit']}s at {results['sites_counted']} of {results['sites']} {where}."
    ]
    if "where" in results:
        lines.append(f"Of the rows where {results['where']}.")
    if seen := results.get("without_test_share"):
        lines.append(
            f"No test share was kept at {listed(seen)}, so all their records were measured. If the "
            "model was trained on those, these figures flatter it."
        )
    elif seen is not None:
        lines.append("These are the sites' test shares, on which no run has trained.")
    if results["epsilon"] is None:
        lines.append("Privacy: none. This run added no noise.")
    else:
        lines.append(privacy_line(results["simulated"], results["epsilon"], results["delta"]))
    if results["epsilon"] is not None and "confidence" in results:
        lines.append(f"Brackets hold {results['confidence']:.0%} intervals for the noise.")
    return lines
