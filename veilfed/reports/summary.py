"""A training run's progress and its summary, for the terminal and for a notebook."""

import base64
import glob
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from veilfed.agreement.files import read_json
from veilfed.agreement.run_folder import FORMAT_VERSION, RunFolder
from veilfed.display import Block, Shown
from veilfed.errors import VeilfedError
from veilfed.reports.contribution import cut_in_words
from veilfed.reports.description import privacy_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

SECONDS_BETWEEN_LINES = 1.0
MOST_NOTICES = 3
EARLIER = ".earlier-"
"""With a number, this ends the name of a folder that made way for a later run."""
RISK_METRICS = ("mean_risk", "observed_rate", "brier", "calibration_slope")
THRESHOLD_METRICS = ("sensitivity", "specificity", "ppv", "npv")


class Progress:
    """At most a line a second, and one for each failed attempt and for the last round."""

    def __init__(self, rounds: int, show: Callable[[str], None]) -> None:
        self._rounds, self._show, self._shown = rounds, show, 0.0
        self._test: Mapping[str, float] = {}

    def __call__(self, entry: Mapping[str, Any]) -> None:
        self._test = entry.get("test") or self._test
        place = f"Round {entry['round']}/{self._rounds}"
        due = time.monotonic() - self._shown >= SECONDS_BETWEEN_LINES
        if entry["outcome"] == "failed":
            self._show(f"{place}, attempt {entry['attempt']} failed. {entry['reason']}")
        elif due or entry["round"] == self._rounds:
            self._shown = time.monotonic()
            parts = [place, *(f"{k} {v:.4g}" for k, v in list(self._test.items())[:1])]
            if epsilons := [e for e in entry["epsilons"].values() if e is not None]:
                parts.append(f"epsilon {max(epsilons):.3f}")
            self._show("  ".join(parts))


class RunResult(dict[str, Any]):
    """A dict that knows its folder, and can stand for it as a path."""

    # The file and the key that tell this folder from a later one of the same name.
    _marker = "run.json", "digest"

    def __init__(self, values: Mapping[str, Any], folder: Path | str) -> None:
        super().__init__(values)
        self._path = Path(folder).absolute()
        self._identity = self._identity_of(self._path)

    @property
    def folder(self) -> Path:
        """It follows the run if a later one with the same `out` has moved it aside."""
        earlier = self._path.parent.glob(f"{glob.escape(self._path.name)}{EARLIER}*")
        places = (
            path for path in (self._path, *earlier) if self._identity_of(path) == self._identity
        )
        if place := next(places, None):
            return place
        raise VeilfedError(f"This run is no longer in {self._path}. Give its new place as a path.")

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    def _identity_of(self, folder: Path) -> Any:
        name, key = self._marker
        with suppress(VeilfedError):
            return read_json(folder / name, FORMAT_VERSION).get(key)
        return None

    def _last_place(self) -> Path:
        """To show, which must not fail."""
        with suppress(VeilfedError):
            return self.folder
        return self._path


class Summary(Shown, RunResult):
    """What `summary.json` holds."""

    @classmethod
    def read(cls, folder: Path | str) -> Self:
        stored = RunFolder(Path(folder)).read_summary()
        return cls({key: value for key, value in stored.items() if key != "version"}, folder)

    @property
    def table(self) -> "DataFrame":
        """A row for each test metric, with a column for all test records and for each site's."""
        import pandas as pd

        sites = (self.get("site_tests") or {}).get("sites", {})
        return pd.DataFrame({"(all)": self["test"] or {}, **sites}).rename_axis("metric")

    def plot(self) -> "Figure":
        """The learning curve and, for a model that predicts chances, its calibration."""
        from veilfed.audit.verification import audit_run
        from veilfed.reports.charts import draw_learning_curve
        from veilfed.reports.figures import draw_calibration, drawing

        points = self.get("calibration")
        with drawing(9 if points else 6, 3.6) as figure:
            curve, *beside = figure.subplots(1, 1 + bool(points), squeeze=False)[0]
            if not draw_learning_curve(curve, audit_run(self.folder)):
                raise VeilfedError("This run has no test metrics and no scores, so no curve.")
            curve.legend(frameon=False, fontsize=9)
            if points:
                draw_calibration(beside[0], [points])
        return figure

    def _blocks(self) -> list[Block]:
        return [*summary_lines(self, self._last_place())]

    def _repr_html_(self) -> str:
        from veilfed.reports.figures import rendered

        try:
            image = base64.b64encode(rendered(self.plot(), "svg")).decode()
        except VeilfedError:
            return super()._repr_html_()
        source = f"data:image/svg+xml;base64,{image}"
        return f'{super()._repr_html_()}<img alt="The learning curve" src="{source}">'


def summary_lines(summary: Mapping[str, Any], folder: Path) -> list[str]:
    finished = summary["status"] == "finished"
    lines = [
        f"Finished {summary['rounds']} rounds." if finished else f"The run {summary['reason']}."
    ]
    lines += _test_lines(summary)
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
    if summary.get("calibrated") is False:
        lines.append("Its calibration rounds did not finish, so do not rely on its risks.")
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
    if "absent" in summary:
        lines.append(f"Took no part: {', '.join(summary['absent'])}")
    if "withdrawn" in summary:
        lines.append(f"Withdrew: {', '.join(summary['withdrawn'])}")
    if summary["without_model"]:
        lines.append(f"Not yet given the result: {', '.join(summary['without_model'])}")
    return [*lines, f"Results are in {folder}"]


def _test_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    test, threshold = summary["test"] or {}, summary.get("decision_threshold")
    risks = "Risks" if summary.get("outcome") is None else f"Risks of {summary['outcome']!r}"
    answers = f"Yes from a chance of {threshold:.3g}" if threshold else "Answers"
    groups = {
        "Test": [name for name in test if name not in RISK_METRICS + THRESHOLD_METRICS],
        risks: RISK_METRICS,
        answers: THRESHOLD_METRICS,
    }
    for title, names in groups.items():
        if figures := [f"{name} {test[name]:.4g}" for name in names if name in test]:
            yield f"{title}: {', '.join(figures)}"
