"""The terminal: results on standard output, and a run's progress and all else on standard error."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

console = Console(highlight=False, soft_wrap=True)
errors = Console(stderr=True, highlight=False, soft_wrap=True)


def text(value: object, style: str = "") -> Text:
    """Users' text, with no markup read and no control character obeyed."""
    shown = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))
    return Text("".join(shown), style=style)


SECONDS_BETWEEN_LINES = 1.0
MOST_NOTICES = 3


class Progress:
    """At most a line a second on standard error, and one for each failed attempt."""

    def __init__(self, rounds: int) -> None:
        self._rounds, self._shown = rounds, 0.0
        self._test: Mapping[str, float] = {}

    def __call__(self, entry: Mapping[str, Any]) -> None:
        self._test = entry.get("test") or self._test
        place = f"Round {entry['round']}/{self._rounds}"
        if entry["outcome"] == "failed":
            errors.print(
                text(f"{place}, attempt {entry['attempt']} failed. {entry['reason']}", "dim")
            )
        elif time.monotonic() - self._shown >= SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            parts = [place, *(f"{k} {v:.4g}" for k, v in list(self._test.items())[:1])]
            if epsilons := [e for e in entry["epsilons"].values() if e is not None]:
                parts.append(f"epsilon {max(epsilons):.3f}")
            errors.print(text("  ".join(parts), "dim"))


def show_summary(summary: Mapping[str, Any], folder: Path) -> None:
    from veilfed.reports.contribution import cut_in_words
    from veilfed.reports.description import privacy_line

    finished = summary["status"] == "finished"
    lines = [
        f"Finished {summary['rounds']} rounds." if finished else f"The run {summary['reason']}."
    ]
    if summary["test"]:
        lines.append("Test: " + ", ".join(f"{k} {v:.4g}" for k, v in summary["test"].items()))
    if threshold := summary.get("decision_threshold"):
        lines.append(f"The answer is yes from a chance of {threshold:.3g}.")
    for key, title in (("site_tests", "Global model"), ("personal_tests", "Personal models")):
        if across := summary.get(key):
            figures = ", ".join(
                f"{name} {across[name]:.4g}" for name in ("mean", "worst", "spread")
            )
            lines.append(f"{title} on each site's own data: {across['metric']} {figures}")
    spent = [site for site in summary["sites"].values() if site["epsilon"] is not None]
    if spent:
        lines.append(privacy_line(summary["simulated"], summary["guarantee"], spent[0]["delta"]))
    else:
        lines.append("Privacy: none. This run added no noise.")
    if summary["overflowed"]:
        lines.append(
            f"In the last round, {summary['overflowed']} sites had values beyond the fixed-point "
            "range. The excess is not in the model; more rounds would carry it in."
        )
    if "simulated_time" in summary:
        lines.append(
            f"Simulated time: {summary['simulated_time']:g}. An update at speed 1 takes 1."
        )
    notices = {site: cut_in_words(last) for site, last in summary.get("lowered", {}).items()}
    cut = [f"{site}: {notice}" for site, notice in notices.items() if notice]
    lines += cut[:MOST_NOTICES]
    if len(cut) > MOST_NOTICES:
        lines.append(f"`veilfed report` lists all {len(cut):,} sites whose weight is cut.")
    if "withdrawn" in summary:
        lines.append(f"Withdrew: {', '.join(summary['withdrawn'])}")
    if summary["without_model"]:
        lines.append(f"Not yet given the result: {', '.join(summary['without_model'])}")
    console.print(text("\n".join([*lines, f"Results are in {folder}"])))
