"""The report's charts, each as an SVG image that needs no other file."""

import base64
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from veilfed.audit.findings import Audit
from veilfed.plan.task import is_error
from veilfed.reports.contribution import cuts_in
from veilfed.reports.figures import rendered
from veilfed.reports.tables import evenly_spaced
from veilfed.text import rounded_up
from veilfed.workloads.progress import pooled

INK, ACCENT, SECOND, LIMIT = "#4a5562", "#1f5f99", "#c77700", "#1c2430"
# More sites than this share one colour, since a legend could not tell them apart.
MOST_NAMED = 10
MOST_LINES, MOST_POINTS, MOST_COLUMNS = 100, 400, 200
MOST_SCORES = 12
_CURVES = {
    "mse": "Mean squared error",
    "relative_mse": "Relative squared error",
    "c_index": "C-index",
}
_DASHES = ("-", (0, (5, 2)), (0, (2, 1.5)), (0, (6, 2, 1, 2)))


@dataclass(frozen=True)
class Chart:
    source: str
    description: str


def epsilon_chart(audit: Audit) -> Chart | None:
    sites = [site for site in audit.sites.values() if site.spends]
    if not audit.private or not sites:
        return None
    budget, axes = audit.agreement.plan.privacy.epsilon, _axes(audit, "Epsilon spent")
    if len(sites) > MOST_LINES:
        sites = evenly_spaced(sorted(sites, key=lambda site: site.epsilon or 0), MOST_LINES)
    for number, site in enumerate(sites):
        spends = evenly_spaced(site.spends, MOST_POINTS)
        # Dashes keep lines apart where they coincide, and on paper without colour.
        style: dict[str, Any] = {"label": site.name, "linestyle": _DASHES[number % len(_DASHES)]}
        if len(sites) > MOST_NAMED:
            style = {"label": None if number else "a site", "color": ACCENT, "alpha": 0.4}
        rounds, epsilons = [0, *(s.round for s in spends)], [0, *(s.epsilon or 0 for s in spends)]
        axes.step(rounds, epsilons, where="post", linewidth=1.3, **style)
    axes.axhline(budget, color=LIMIT, linewidth=2, label=f"budget ({budget:g})")
    axes.set_ylim(0, 1.08 * budget)
    return _chart(
        axes,
        f"Epsilon after each round. The highest is {rounded_up(audit.epsilon)}, "
        f"against a budget of {budget:g}.",
    )


def accuracy_chart(audit: Audit) -> Chart | None:
    axes = _axes(audit, "")
    description = draw_learning_curve(axes, audit)
    return _chart(axes, description) if description else None


def draw_learning_curve(axes: Axes, audit: Audit) -> str | None:
    """Returns what it drew in words, or None if the run has nothing to draw."""
    metric = audit.agreement.plan.task.headline
    name = _CURVES.get(metric, metric.capitalize())
    tested = [(a.round, a.test[metric]) for a in audit.attempts if a.test and metric in a.test]
    # Sites score at about the same shares of the run, so their first scores go together, and so on.
    cut = {} if audit.own_site else cuts_in(audit)
    in_turn = zip_longest(*(site.answers for name, site in audit.sites.items() if name not in cut))
    scores = [pooled([each for each in turn if each]) for turn in in_turn]
    if not tested and not scores:
        return None
    # The sites' scores share an axis with no metric but accuracy.
    own_scale, series = metric != "accuracy" and bool(tested), []
    name = name if tested or metric == "accuracy" else "Score"
    _by_round(axes, audit, name)
    if tested:
        axes.plot(
            *zip(*evenly_spaced(tested, MOST_POINTS), strict=True), ".-", color=ACCENT, label="test"
        )
        series.append("on the test records, as the coordinator reports it")
    if scores and not own_scale:
        shown = evenly_spaced(scores, MOST_SCORES)
        rounds = [(score["first_round"] + score["last_round"]) / 2 for score in shown]
        values = [score["value"] for score in shown]
        bars = np.transpose([(s["value"] - s["low"], s["high"] - s["value"]) for s in shown])
        axes.errorbar(rounds, values, bars, fmt="o", color=SECOND, capsize=3, label="at the sites")
        task = audit.agreement.plan.task
        has_rule = bool(task.decision_threshold or task.decision_weights)
        held_out = audit.terms.demand.validation_share
        series.append(
            f"from the sites' {'noised' if audit.private else 'exact'} counts on "
            f"{'their validation records' if held_out else 'the records that they train on'}, "
            "with 95% intervals"
            + ", and without the sites whose weight ended cut" * bool(cut)
            + ". The sites count the likeliest class, and not the plan's decision rule" * has_rule
        )
    if own_scale:
        axes.set_ylim(0, None if is_error(metric) else 1)
    else:
        axes.set_ylim(0, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return f"{name} after each round, {' and '.join(series)}."


def weights_chart(audit: Audit) -> Chart | None:
    sites = evenly_spaced(list(audit.sites.values()), MOST_LINES)
    done = [attempt for attempt in audit.attempts if attempt.outcome == "done"]
    if not done:
        return None
    columns = min(len(done), MOST_COLUMNS)
    weights = np.array([[a.weights.get(site.name, 0.0) for a in done] for site in sites])
    means = np.stack([part.mean(axis=1) for part in np.array_split(weights, columns, axis=1)], 1)
    axes = _axes(audit, "", height=1.0 + 0.15 * min(max(len(sites), 4), 25))
    shades = LinearSegmentedColormap.from_list("weights", ["#d3e3f3", "#123c63"])
    image = axes.imshow(
        np.ma.masked_equal(means, 0),
        cmap=shades,
        vmin=0,
        aspect="auto",
        interpolation="none",
        extent=(0.5, len(done) + 0.5, len(sites) - 0.5, -0.5),
    )
    axes.set_xlim(0.5, len(done) + 0.5)
    rows = evenly_spaced(range(len(sites)), 25)
    axes.set_yticks(rows, [sites[row].name for row in rows])
    axes.grid(False)
    bar = axes.figure.colorbar(image, format=PercentFormatter(1), label="Weight", pad=0.02)
    bar.ax.tick_params(labelsize=9)
    description = "Each site's weight in each round. A blank means that it was not in the sum."
    if columns < len(done):
        description += " Neighbouring rounds are averaged."
    if len(sites) < len(audit.sites):
        description += f" {len(sites)} of {len(audit.sites):,} sites are shown."
    return _chart(axes, description)


def _axes(audit: Audit, label: str, height: float = 2.7) -> Axes:
    axes = Figure(figsize=(7.6, height), layout="constrained").subplots()
    _by_round(axes, audit, label)
    return axes


def _by_round(axes: Axes, audit: Audit, label: str) -> None:
    axes.set(xlabel="Round", ylabel=label, xlim=(0, audit.agreement.plan.rounds * 1.01))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(colors=INK, labelsize=9)
    axes.grid(axis="y", color="#e3e7ec")


def _chart(axes: Axes, description: str) -> Chart:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    assert isinstance(axes.figure, Figure)
    return figure_chart(axes.figure, description)


def figure_chart(figure: Figure, description: str) -> Chart:
    source = "data:image/svg+xml;base64," + base64.b64encode(rendered(figure, "svg")).decode()
    return Chart(source, description)
