"""From a sweep's runs to means, paired intervals and a table."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from veilfed.display import TextTable
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan, is_error
from veilfed.reports.summary import RISK_METRICS, THRESHOLD_METRICS
from veilfed.sweeps.grid import ALONE, MAX_SITES_ALONE, Row, describe

CONFIDENCE = 0.95

# Figures such as the calibration slope are reported, but have no better direction to compare by.
_CLASS_METRICS = ("balanced_accuracy", "auc", "auprc", "brier", "loss")
# By the headline, which comes first.
_OTHER_METRICS = {
    "mse": ("relative_mse", "mae"),
    "relative_mse": (),
    "c_index": ("loss",),
    "dice": ("pooled_dice", "loss"),
    "perplexity": ("accuracy", "loss"),
}


def choose_metric(task: TaskPlan, wanted: str | None) -> str:
    others = _CLASS_METRICS + THRESHOLD_METRICS * task.has_yes_or_no
    own = (task.headline, *_OTHER_METRICS.get(task.headline, others))
    across = [
        f"{whose}_{of}_{own[0]}" for whose in ("site", "personal") for of in ("mean", "worst")
    ]
    if wanted is None:
        unbalanced = task.class_weights or task.decision_weights or task.decision_threshold
        return "balanced_accuracy" if unbalanced else own[0]
    if wanted not in (*own, *across):
        raise VeilfedError(
            f"This task has no metric {wanted!r}. Choose from {', '.join([*own, *across])}."
        )
    return wanted


def interval(values: Sequence[float]) -> dict[str, float | None]:
    """The mean, and half the width of its Student t interval (None for one value)."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return {"mean": fmean(values), "margin": None}
    quantile = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2))
    spread = 0.0 if math.isclose(min(values), max(values)) else stdev(values)
    return {"mean": fmean(values), "margin": quantile * spread / math.sqrt(len(values))}


def mean_of(each: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean of every figure that all of them have."""
    shared = [name for name in each[0] if all(name in other for other in each)]
    return {name: fmean(one[name] for one in each) for name in shared}


def mean_figures(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Several sites' runs as one. A single run stays as it is."""
    metrics = mean_of([run["metrics"] for run in each])
    for name in (name for name in metrics if "_worst_" in name):
        metrics[name] = (max if is_error(name) else min)(run["metrics"][name] for run in each)
    points = each[0].get("calibration") if len(each) == 1 else None
    return {
        **({"calibration": points} if points else {}),
        "metrics": metrics,
        "epsilon": each[0]["epsilon"],
        "ended_early": any(run["ended_early"] for run in each),
        "curve": [mean_of(points) for points in zip(*(run["curve"] for run in each), strict=False)],
    }


def summarise(rows: list[Row], runs: list[list[dict[str, Any]]], metric: str) -> dict[str, Any]:
    """Differences are from the first row, seed by seed, since a seed fixes the split."""

    def by_seed(of_row: list[dict[str, Any]]) -> dict[int, float]:
        return {
            run["seed"]: run["metrics"][metric]
            for run in of_row
            if metric in run.get("metrics", ())
        }

    reference = by_seed(runs[0])
    summaries: list[dict[str, Any]] = []
    for row, of_row in zip(rows, runs, strict=True):
        values, done = by_seed(of_row), [run for run in of_row if "error" not in run]
        paired = [value - reference[seed] for seed, value in values.items() if seed in reference]
        epsilons = [run["epsilon"] for run in done if run["epsilon"] is not None]
        summaries.append(
            {
                "name": row.name,
                "settings": row.settings,
                "baseline": row.baseline,
                "result": interval(list(values.values())) if values else None,
                "difference": interval(paired) if paired and summaries else None,
                "means": mean_of([run["metrics"] for run in done]) if done else {},
                "epsilon": max(epsilons, default=None),
                "runs": of_row,
            }
        )
    return {
        "metric": metric,
        "records": "validation" if rows[0].plan.simulation.validation else "test",
        "seeds": len(runs[0]),
        "failed": sum("error" in run for of_row in runs for run in of_row),
        "rows": summaries,
    }


def results_tables(results: Mapping[str, Any]) -> list[TextTable]:
    """The comparison, then the means of the other figures."""
    tables, rows = [results_table(results)], results["rows"]
    for title, names in (
        ("Risks", ("auprc", *RISK_METRICS)),
        ("At the decision threshold", THRESHOLD_METRICS),
    ):
        if known := [name for name in names if any(name in row["means"] for row in rows)]:
            headings = ["setting", *(name.replace("_", " ") for name in known)]
            cells = [[row["name"], *(_figure(row["means"].get(n)) for n in known)] for row in rows]
            tables.append(TextTable(title, headings, cells))
    return tables


def results_table(results: Mapping[str, Any]) -> TextTable:
    metric, rows = results["metric"], results["rows"]
    shown = ("accuracy", "balanced_accuracy", "auc", "mse", "relative_mse")
    others = [
        name for name in shown if name != metric and any(name in row["means"] for row in rows)
    ]
    notes = [_notes(row, metric) for row in rows]
    records = [
        {
            "setting": row["name"],
            metric.replace("_", " "): _with_margin(row["result"], ""),
            "difference": _with_margin(row["difference"], "+"),
            **{name.replace("_", " "): _figure(row["means"].get(name)) for name in others},
            "epsilon": "" if row["epsilon"] is None else f"{row['epsilon']:.2f}",
            **({"notes": note} if any(notes) else {}),
        }
        for row, note in zip(rows, notes, strict=True)
    ]
    caption = (
        f"± is a {CONFIDENCE:.0%} interval over seeds. Differences are from the first row, paired "
        "by seed. These figures and the choice of settings lie outside the privacy guarantee."
    )
    seeds = f"{results['seeds']} seed{'s' * (results['seeds'] > 1)}"
    return TextTable.from_records(
        f"On {results['records']} records, {seeds}", records, caption, int(any(notes))
    )


def _notes(row: Mapping[str, Any], metric: str) -> str:
    runs = row["runs"]
    tuned = Counter(describe(run["tuned"]) for run in runs if run["tuned"])
    counts = {
        "failed": sum("error" in run for run in runs),
        "tuning runs without a result": sum(
            value is None for run in runs for value in run["validation"].values()
        ),
        "ended early": sum(run.get("ended_early", False) for run in runs),
        "without this metric": sum(metric not in run.get("metrics", [metric]) for run in runs),
    }
    notes = [
        name if len(tuned) == 1 else f"{name} ({count}x)" for name, count in tuned.most_common()
    ]
    notes += [f"{count} {what}" for what, count in counts.items() if count]
    if row["baseline"] == ALONE and len(runs[0].get("folders", ())) == MAX_SITES_ALONE:
        notes.append(f"{MAX_SITES_ALONE} sites")
    return "; ".join(notes)


def _figure(value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.4f}" if 1e-4 <= abs(value) < 100 else f"{value:{sign}.4g}"


def _with_margin(found: Mapping[str, float | None] | None, sign: str) -> str:
    if found is None:
        return ""
    mean = _figure(found["mean"], sign)
    return mean if found["margin"] is None else f"{mean} ± {_figure(found['margin'])}"
