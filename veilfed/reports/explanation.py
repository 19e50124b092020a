"""What an additive model makes of each column, and of one record. It reads the model alone."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy

from veilfed.agreement.run_folder import RunFolder
from veilfed.data.features import from_log_scale, log_scale
from veilfed.data.loading import load_inputs
from veilfed.data.records import Records
from veilfed.data.tasks import SPAN, Regression, task_for
from veilfed.display import Block, Shown, TextTable
from veilfed.errors import VeilfedError
from veilfed.models.additive import AdditiveLayout, Axis, Term, effects_at
from veilfed.plan.as_study import invertible
from veilfed.plan.plan import Plan
from veilfed.plan.task import Column
from veilfed.text import readable
from veilfed.workloads.studies.columns import readable_columns
from veilfed.workloads.study_results import result_file

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
# A term is clear if the sums are this many times likelier with an effect than without one.
CLEAR_ODDS = 20
UNCLEAR = (
    "A column that is not clear cannot be told from noise and chance at this budget and with so "
    "many cases: do not read its shape or its direction."
)
# A table shows a curve at these shares of its records, and at most so many levels and classes.
SHOWN_SHARES, MOST_LEVELS, MOST_OUTPUTS = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99), 12, 10


def explain(run: Path | str, data: Any = None, row: int = 1) -> "Explanation":
    """Each column's curve and importance in a run's additive model. It costs no privacy.

    With `data`, also the reasons for the prediction on its record number `row`, counted from 1.
    """
    folder = RunFolder(Path(run))
    plan = folder.read_agreement().plan
    if plan.study_table or plan.model.name != "additive":
        raise VeilfedError(
            f"{folder.path} holds no additive model, and only that kind explains itself exactly. "
            "Train one with --set model.name=additive."
        )
    model = _Curves(plan, result_file(folder))
    terms = sorted(map(model.described, model.layout.terms), key=lambda term: -term["importance"])
    return Explanation(
        version=FORMAT_VERSION,
        scale=model.scale,
        baseline=model.by_output(model.baseline),
        terms=terms,
        record=None if data is None else model.reasons(data, row),
    )


class Explanation(Shown, dict[str, Any]):
    """What `explain --json` prints. An effect is a difference from the average record."""

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each value of each term, and a column of effects for each output."""
        import pandas as pd

        shared = ("term", "importance", "clear")
        return pd.concat(
            [
                pd.DataFrame(
                    {key: term[key] for key in (*shared, "value", "records")}
                    | {_heading(self, name): each for name, each in term["effects"].items()}
                )
                for term in self["terms"]
            ],
            ignore_index=True,
        )

    def plot(self) -> "Figure":
        """The reasons, where a record was given, and otherwise the curves."""
        from veilfed.reports.effect_plots import plot_curves, plot_reasons

        return plot_reasons(self) if self["record"] else plot_curves(self)

    def importance_table(self) -> TextTable:
        total = sum(term["importance"] for term in self["terms"]) or 1
        rows = [
            [
                term["term"],
                f"{term['importance']:.3g}",
                f"{term['importance'] / total:.0%}",
                "yes" if term["clear"] else "no",
            ]
            for term in self["terms"]
        ]
        caption = (
            f"Importance is the mean size of a column's effect, in {self['scale']}. Effects are "
            "associations, and columns that are alike share theirs."
        ) + f" {UNCLEAR}" * (not all(term["clear"] for term in self["terms"]))
        return TextTable("Importance", ["Column", "Importance", "Share", "Clear"], rows, caption)

    def _blocks(self) -> Sequence[Block]:
        outputs = list(self["baseline"])[:MOST_OUTPUTS]
        headings = ["Column", "Value", *(_heading(self, name) for name in outputs)]
        if record := self["record"]:
            rows = [["(average record)", "", *(f"{self['baseline'][o]:.4g}" for o in outputs)]]
            rows += [
                [
                    each["term"] + " (not clear)" * (not each["clear"]),
                    readable(each["value"]),
                    *(_signed(each["effect"][o]) for o in outputs),
                ]
                for each in record["reasons"]
            ]
            rows.append(["(total)", "", *(f"{record['total'][o]:.4g}" for o in outputs)])
            found = ", ".join(f"{name} {readable(x)}" for name, x in record["prediction"].items())
            title = f"Record {record['row']:,}, in {self['scale']}"
            return [TextTable(title, headings, rows), f"This gives {found}."]
        rows = [
            [term["term"] * (at == 0), readable(term["value"][point])]
            + [_signed(term["effects"][output][point]) for output in outputs]
            for term in self["terms"]
            if term["clear"]
            for at, point in enumerate(_telling_points(term))
        ]
        caption = "Against the average record. --json and .table give every value and column."
        effects = TextTable(f"Effects, in {self['scale']}", headings, rows, caption)
        return [self.importance_table(), *[effects] * bool(rows)]


def _signed(effect: float) -> str:
    return f"{effect:+,.0f}" if abs(effect) >= 100 else f"{effect:+.3g}" if effect else "0"


def _heading(explanation: Explanation, output: str) -> str:
    return "effect" if len(explanation["baseline"]) == 1 else f"effect on {output}"


def _telling_points(term: dict[str, Any]) -> list[int]:
    """Along a curve, or else the levels that matter most."""
    records, curve = np.array(term["records"]), term["curve_points"]
    if curve:
        passed = records[:curve].cumsum() / records[:curve].sum()
        along = np.searchsorted(passed, SHOWN_SHARES).clip(max=curve - 1)
        return [*dict.fromkeys(along.tolist()), *range(curve, len(records))]
    weights = records * np.abs(list(term["effects"].values())).max(axis=0)
    return sorted(np.argsort(-weights, kind="stable")[:MOST_LEVELS].tolist())


class _Curves:
    """A stored model, with each term centred on its records and in the label's units."""

    def __init__(self, plan: Plan, path: Path) -> None:
        self._plan, self._task, self.layout = plan, task_for(plan.task), AdditiveLayout(plan)
        self._values, self._intercept, self._evidence, self._counts = self._read(path)
        classes, label = [str(name) for name in plan.task.classes or []], plan.task.label
        self._outputs = classes[-self.layout.logits :] or [str(label)]
        unit, middle, self.scale = 1.0, 0.0, f"log odds of {self._outputs[0]}"
        if isinstance(self._task, Regression):
            unit, middle, self.scale = self._task.unit, self._task.middle, f"units of {label}"
        elif len(self._outputs) > 1:
            self.scale = "log odds"
        self._effects, self.baseline = unit * self._values, middle + unit * self._intercept
        for term in self.layout.terms:
            mean = np.average(self._effects[term.span], axis=0, weights=self._counts[term.span])
            self._effects[term.span] -= mean
            self.baseline += mean

    def by_output(self, values: np.ndarray) -> dict[str, Any]:
        """The last axis has a place for each output."""
        return dict(zip(self._outputs, values.T.tolist(), strict=True))

    def described(self, term: Term) -> dict[str, Any]:
        """At the knots, between which a curve is straight on its column's scale."""
        counts, effects = self._counts[term.span], self._effects[term.span]
        kept, each = np.flatnonzero(counts), [_node_values(axis) for axis in term.axes]
        values = each[0] if len(each) == 1 else [[a, b] for a in each[0] for b in each[1]]
        return {
            "term": term.name,
            "columns": [axis.name for axis in term.axes],
            "importance": float(np.average(np.abs(effects).mean(axis=1), weights=counts)),
            "clear": self._is_clear(term),
            "curve_points": int(np.count_nonzero(kept < term.curve_nodes)),
            "log": bool(term.curve_nodes) and term.axes[0].column.log,
            "value": [values[node] for node in kept],
            "records": counts[kept].round(1).tolist(),
            "effects": self.by_output(effects[kept]),
        }

    def reasons(self, data: Any, row: int) -> dict[str, Any]:
        plan, plain = self._plan, invertible(self._plan.task)
        features = np.asarray(load_inputs(data, plan.task, plan.folder))
        if not (isinstance(row, int | np.integer) and 1 <= row <= len(features)):
            raise VeilfedError(f"There is no record {row!r:.20}. Give 1 to {len(features):,}.")
        # The model's own encoding does not say whether a number was missing.
        read = np.asarray(load_inputs(data, plain, plan.folder, warn=False))[row - 1 : row]
        record, columns = Records(read, np.zeros(1, np.int64)), readable_columns(plain)
        places = self.layout.places(features[row - 1 : row])
        effects, reasons = effects_at(self._effects, places)[0], []
        for at in np.argsort(-np.abs(effects).max(axis=1), kind="stable"):
            term = self.layout.terms[at]
            values = [columns[axis.name].values_in(record)[0] for axis in term.axes]
            value = values if len(values) > 1 else values[0]
            reason = {"term": term.name, "value": value, "clear": self._is_clear(term)}
            reasons.append(reason | {"effect": self.by_output(effects[at])})
        outputs = self.layout.outputs_at(self._values, self._intercept, places)
        predicted = self._task.predictions(outputs)
        return {
            "row": int(row),
            "reasons": reasons,
            "total": self.by_output(self.baseline + effects.sum(axis=0)),
            "prediction": {name: column.tolist()[0] for name, column in predicted.items()},
        }

    def _is_clear(self, term: Term) -> bool:
        return bool(self._evidence[self.layout.terms.index(term)] > math.log(CLEAR_ODDS))

    def _read(self, path: Path) -> list[np.ndarray]:
        nodes, logits = self.layout.nodes, self.layout.logits
        shapes: dict[str, tuple[int, ...]] = {"values": (nodes, logits), "intercept": (logits,)}
        shapes |= {"evidence": (len(self.layout.terms),), "counts": (nodes,)}
        try:
            stored = safetensors.numpy.load_file(path)
            found = [stored[name].astype(float).reshape(shape) for name, shape in shapes.items()]
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
            found = [np.array(math.nan)]
        if not all(np.isfinite(array).all() for array in found) or found[-1].min() < 0:
            raise VeilfedError(f"{path} is damaged, or is not this run's model. Restore it.")
        if not all(found[-1][term.span].any() for term in self.layout.terms):
            raise VeilfedError(f"The run ended before the model in {path} had learnt anything.")
        return found


def _node_values(axis: Axis) -> list[Any]:
    if axis.column.categories:
        return [*axis.column.categories, None]
    numbers = _unscaled(np.linspace(*axis.ends, axis.curve_nodes), axis.column)
    return [float(f"{number:.6g}") for number in numbers] + [None] * axis.column.flag_missing


def _unscaled(features: np.ndarray, column: Column) -> np.ndarray:
    assert column.range
    ends, low = np.array(column.typical or column.range), column.range[0]
    ends = log_scale(ends, low) if column.log else ends
    values = ends.mean() + features / (1 if column.typical else SPAN) * (ends[1] - ends[0]) / 2
    values = from_log_scale(values, low) if column.log else values
    return values.round(9 - math.ceil(math.log10(column.range[1] - low))).clip(*column.range)
