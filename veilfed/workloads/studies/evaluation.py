"""A model's accuracy, AUC and calibration, or its errors, overall and by subgroup."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import numpy as np

from veilfed.data.records import Inputs, Records
from veilfed.data.tasks import MAX_AUC_CLASSES, SPAN, Classification, Multilabel
from veilfed.plan.as_study import model_task
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.columns import readable_columns
from veilfed.workloads.studies.intervals import (
    LEAST_COUNT,
    CellNoise,
    Interval,
    estimate,
    is_clear,
    ratio,
)
from veilfed.workloads.studies.tally import Entries, NoisedCells, Tally


def evaluation_for(plan: Plan) -> Tally:
    return RegressorEvaluation(plan) if plan.task.range else ClassifierEvaluation(plan)


class _ByGroup(Tally):
    """Every table's first axis is the subgroup, so subgroups cost no extra privacy."""

    def __init__(self, plan: Plan, tables: list[NoisedCells]) -> None:
        assert plan.evaluation
        task, asked = plan.task, plan.evaluation
        self._by = asked.by
        # None stands for the rows in which the column is missing, or without `by`, for all.
        self._groups = [*(task.columns[asked.by].categories or []), None] if asked.by else [None]
        super().__init__(
            plan, [NoisedCells((len(self._groups), *t.shape), t.bound) for t in tables]
        )

    def features(self, deployed: bool) -> Callable[[Records], Records]:
        """The model's outputs and each row's subgroup. Of all studies, only this needs torch."""
        from veilfed.models.learner import TorchLearner

        plan, task = self.plan, model_task(self.plan)
        # No gradient is taken, so the checks that private training needs can be left out.
        scored = plan.with_values("privacy", enabled=False).with_values("training", engine="tuned")
        scored = scored.model_copy(update={"task": task})
        model = TorchLearner(scored, 0, rows_a_round=0 if deployed else None)
        self.notes = model.notes

        def features(records: Records) -> Records:
            if not len(records):
                return records
            group, inputs = np.zeros(len(records), int), records.inputs
            if self._by:
                group = readable_columns(plan.task)[self._by].read(records)
            if self._by and self._by not in task.columns:
                inputs = _without_last_features(inputs, plan.task.columns[self._by].width)
            outputs = model.outputs(model.start(), model.prepare(replace(records, inputs=inputs)))
            return replace(records, inputs={"outputs": outputs, "group": group})

        return features

    @abstractmethod
    def _entries(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        """What the rows add to their own subgroup's tables."""

    @abstractmethod
    def _metrics(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        """The estimates from one subgroup's tables."""

    def entries(self, records: Records) -> Iterator[Entries]:
        inputs = cast(dict[str, np.ndarray], records.inputs)
        outputs = np.nan_to_num(inputs["outputs"]).astype(np.float64)
        entries = self._entries(outputs, records.targets)
        for table, (cells, amounts) in zip(self.tables, entries, strict=True):
            yield inputs["group"] * (table.size // len(self._groups)) + cells, amounts

    def summarise(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        overall = self._metrics([t.sum(axis=0) for t in tables], noise.summed(len(self._groups)))
        groups = [
            {"group": group, **self._metrics([table[at] for table in tables], noise)}
            for at, group in enumerate(self._groups if self._by else [])
        ]
        return {"overall": overall, "by": self._by, "groups": groups}


class ClassifierEvaluation(_ByGroup):
    """Each class is a yes-or-no outcome with a predicted chance. Two classes are one outcome."""

    def __init__(self, plan: Plan) -> None:
        assert plan.evaluation
        task, asked = plan.task, plan.evaluation
        self._multilabel = task.kind == "multilabel"
        self._task = Multilabel(task) if self._multilabel else Classification(task)
        self._edges = np.array([0, *asked.edges, 1])
        classes, bins = task.classes or [], len(asked.edges) + 1
        first = 1 if len(classes) == 2 and not self._multilabel else 0
        self._outcomes = range(first, len(classes) if len(classes) <= MAX_AUC_CLASSES else 0)
        # Rows, and rows right less rows wrong. Then for each outcome: rows by truth and bin, and
        # by bin, how far the chances lie from its middle, in widths of the bin.
        each = [NoisedCells((2, bins)), NoisedCells((bins,), 0.5)]
        super().__init__(plan, [NoisedCells((1,)), NoisedCells((1,)), *each * len(self._outcomes)])

    def _entries(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        answers = self._task.decisions(outputs)
        right = (
            (answers == (targets > 0.5)).mean(axis=1) if self._multilabel else answers == targets
        )
        yield 0, 1.0
        yield 0, 2 * right - 1
        chances = self._task.chances(outputs).T
        starts, widths = self._edges[:-1], np.diff(self._edges)
        for outcome in self._outcomes:
            bins = np.searchsorted(self._edges[1:-1], chances[outcome], side="right")
            truth = targets[:, outcome] > 0.5 if self._multilabel else targets == outcome
            yield truth * len(widths) + bins, 1.0
            yield bins, (chances[outcome] - starts[bins]) / widths[bins] - 0.5

    def _metrics(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        count, margin = (noise.redraw(table)[:, 0] for table in tables[:2])
        metrics: dict[str, Any] = {
            "count": noise.count(count[0]),
            "accuracy": ratio((count + margin) / 2, count),
        }
        if self._outcomes:
            histograms = noise.redraw(np.stack(tables[2::2]))
            offsets = noise.redraw(np.stack(tables[3::2]))
            metrics["auc"] = _auc(histograms)
            metrics["calibration"] = self._calibration(histograms.sum(axis=1), offsets.sum(axis=1))
        return metrics

    def _calibration(self, histogram: np.ndarray, offsets: np.ndarray) -> list[dict[str, Any]]:
        """For each bin: the mean predicted chance, and how often the outcome came."""
        rows, edges = [], self._edges.tolist()
        for at, (start, end) in enumerate(pairwise(edges)):
            count = histogram[:, :, at].sum(axis=1)
            predicted = start * count + (end - start) * (offsets[:, at] + count / 2)
            rows.append(
                {
                    "from": start,
                    "to": end,
                    "count": estimate(count, 0, np.inf),
                    "predicted": ratio(predicted, count, start, end),
                    "observed": ratio(histogram[:, 1, at], count),
                }
            )
        return rows


def _auc(histograms: np.ndarray) -> Interval | None:
    """The mean over the outcomes with enough of both truths. Within a bin, all are tied."""
    totals = histograms.sum(axis=3)
    usable = is_clear(totals).all(axis=1)
    if not usable.any():
        return None
    negatives, positives = histograms[:, usable, 0], histograms[:, usable, 1]
    wins = (positives * (negatives.cumsum(axis=2) - negatives / 2)).sum(axis=2)
    pairs = np.maximum(totals[:, usable], LEAST_COUNT).prod(axis=2)
    return estimate((wins / pairs).mean(axis=1), 0, 1)


class RegressorEvaluation(_ByGroup):
    """Labels and predictions are clamped to the label's range, which bounds each error."""

    def __init__(self, plan: Plan) -> None:
        assert plan.task.range
        self._range = plan.task.range[1] - plan.task.range[0]
        super().__init__(plan, [NoisedCells((1,))] * 4)

    def _entries(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        errors = (outputs[:, 0].clip(-SPAN, SPAN) - targets.clip(-SPAN, SPAN)) / (2 * SPAN)
        for amounts in np.ones_like(errors), errors**2, np.abs(errors), errors:
            yield 0, amounts

    def _metrics(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        count, squared, absolute, signed = (noise.redraw(table)[:, 0] for table in tables)
        span = self._range
        return {
            "count": noise.count(count[0]),
            "mse": ratio(squared * span * span, count, 0, span * span),
            "mae": ratio(absolute * span, count, 0, span),
            "bias": ratio(signed * span, count, -span, span),
        }


def _without_last_features(inputs: Inputs, width: int) -> Inputs:
    if not isinstance(inputs, dict):
        return inputs[:, :-width]
    rest = inputs | {"features": inputs["features"][:, :-width]}
    rest = {name: array for name, array in rest.items() if array.shape[1]}
    return rest if len(rest) > 1 else next(iter(rest.values()))
