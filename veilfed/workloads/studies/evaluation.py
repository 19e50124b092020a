"""A model's accuracy, AUC and calibration, or its errors, overall and by subgroup."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, cast

import numpy as np

from veilfed.data.records import Inputs, Records
from veilfed.data.task_base import Mean
from veilfed.data.tasks import MAX_AUC_CLASSES, SPAN, Classification, Multilabel, Survival, task_for
from veilfed.plan.as_study import model_task
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.binned_chances import BinnedChances
from veilfed.workloads.studies.columns import readable_columns
from veilfed.workloads.studies.intervals import (
    CellNoise,
    estimate,
    rate,
    ratio,
)
from veilfed.workloads.studies.tally import Entries, NoisedCells, Tally

# Of a mean: the weights, and the weighted values less a half, which halves their bound.
MEAN_TABLES = [NoisedCells((1,)), NoisedCells((1,), 0.5)]


def evaluation_for(plan: Plan) -> Tally:
    assert plan.evaluation
    if plan.task.kind == "survival":
        return SurvivalEvaluation(plan)
    if task_for(plan.task).means:
        return MeansEvaluation(plan)
    if plan.task.kind == "regression":
        return RegressorEvaluation(plan)
    if plan.evaluation.layout == 1:
        return FirstLayoutEvaluation(plan)
    two = plan.task.kind == "classification" and plan.task.has_yes_or_no
    return TwoClassEvaluation(plan) if two else ManyClassEvaluation(plan)


class _ByGroup(Tally):
    """Every table's first axis is the subgroup, so subgroups cost no extra privacy."""

    def __init__(self, plan: Plan, tables: list[NoisedCells]) -> None:
        assert plan.evaluation
        task, asked = plan.task, plan.evaluation
        self._by, self._own_metric = asked.by, plan.model.metric_name
        tables = tables + MEAN_TABLES * bool(self._own_metric)
        # None stands for the rows in which the column is missing, or without `by`, for all.
        self._groups = [*(task.columns[asked.by].categories or []), None] if asked.by else [None]
        super().__init__(
            plan, [NoisedCells((len(self._groups), *t.shape), t.bound) for t in tables]
        )

    def features(self, deployed: bool, module: Any) -> Callable[[Records], Records]:
        """The model's outputs and each row's subgroup. Of all studies, only this needs torch."""
        from veilfed.models.learner import TorchLearner

        plan, task = self.plan, model_task(self.plan)
        # No gradient is taken, so the checks that private training needs can be left out.
        scored = plan.with_values("privacy", enabled=False).with_values("training", engine="tuned")
        scored = scored.model_copy(update={"task": task})
        model = TorchLearner(scored, 0, module, rows_a_round=0 if deployed else None)
        self.notes, cache = model.notes, None if deployed else model.cache()

        def features(records: Records) -> Records:
            if not len(records):
                return records
            group, inputs = np.zeros(len(records), int), records.inputs
            if self._by:
                group = readable_columns(plan.task)[self._by].read(records)
            if self._by and self._by not in task.columns:
                inputs = _without_last_features(inputs, plan.task.columns[self._by].width)
            prepared = model.prepare(replace(records, inputs=inputs), cache)
            found = {"outputs": model.outputs(model.start(), prepared), "group": group}
            if self._own_metric:
                found["own"] = model.own_metric(model.start(), prepared)
            return replace(records, inputs=found)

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
        own = _mean_entries(Mean(inputs["own"])) if self._own_metric else ()
        entries = chain(self._entries(outputs, records.targets), own)
        for table, (cells, amounts) in zip(self.tables, entries, strict=True):
            yield inputs["group"] * (table.size // len(self._groups)) + cells, amounts

    def summarise(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        def metrics(own: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
            if not self._own_metric:
                return self._metrics(own, noise)
            return self._metrics(own[:-2], noise) | {self._own_metric: _mean(own[-2:], noise)}

        overall = metrics([t.sum(axis=0) for t in tables], noise.summed(len(self._groups)))
        groups = [
            {"group": group, **metrics([table[at] for table in tables], noise)}
            for at, group in enumerate(self._groups if self._by else [])
        ]
        return {"overall": overall, "by": self._by, "groups": groups}


class _OfChances(_ByGroup):
    """Each class is a yes-or-no outcome with a predicted chance. Two classes are one outcome.

    After a layout's own tables, each outcome has two: rows by truth and bin, and their offsets.
    """

    offset_truths = 2

    def __init__(self, plan: Plan, own: list[NoisedCells], edges: Sequence[float] = ()) -> None:
        assert plan.evaluation
        task, asked = plan.task, plan.evaluation
        self._multilabel = task.kind == "multilabel"
        self._task = Multilabel(task) if self._multilabel else Classification(task)
        self._edges = np.unique([0, *asked.edges, *edges, 1])
        classes, bins = task.classes or [], len(self._edges) - 1
        first = 1 if len(classes) == 2 and not self._multilabel else 0
        self._outcomes = range(first, len(classes) if len(classes) <= MAX_AUC_CLASSES else 0)
        self._own = len(own)
        each = [NoisedCells((2, bins)), NoisedCells((self.offset_truths, bins), 0.5)]
        super().__init__(plan, own + each * len(self._outcomes))

    def _truths(self, targets: np.ndarray, outcome: int) -> np.ndarray:
        return targets[:, outcome] > 0.5 if self._multilabel else targets == outcome

    def _margins(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """1 for a right answer, and -1 for a wrong one."""
        answers = self._task.decisions(outputs)
        right = (answers == (targets > 0.5)).mean(1) if self._multilabel else answers == targets
        return 2 * right - 1

    def _binned_entries(self, chances: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        starts, widths = self._edges[:-1], np.diff(self._edges)
        for outcome in self._outcomes:
            bins = np.searchsorted(self._edges[1:-1], chances[:, outcome], side="right")
            cells = self._truths(targets, outcome) * len(widths) + bins
            yield cells, 1.0
            offsets = (chances[:, outcome] - starts[bins]) / widths[bins] - 0.5
            yield cells if self.offset_truths == 2 else bins, offsets

    def _binned(self, tables: list[np.ndarray], noise: CellNoise) -> BinnedChances:
        counts, offsets = (noise.redraw(np.stack(tables[self._own + at :: 2])) for at in (0, 1))
        return BinnedChances(self._edges, counts, offsets)


class TwoClassEvaluation(_OfChances):
    """Four counts by truth and answer hold the number of events far better than many bins do.

    The threshold is also an edge, so each of the four is a sum of bins, and corrects their noise.
    """

    def __init__(self, plan: Plan) -> None:
        self._threshold = min(max(plan.task.yes_from or 0, 1e-12), 1 - 1e-12)
        # Then the chances and their squared errors, each less a half, which halves its bound.
        own = [NoisedCells((2, 2)), *[NoisedCells((1,), 0.5)] * 2]
        super().__init__(plan, own, [self._threshold])

    def _entries(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        chances, answers = self._task.chances(outputs), self._task.decisions(outputs)
        # A chance on the threshold goes in the bin of its answer.
        below = np.nextafter(self._threshold, 0)
        chances = np.where(answers[:, None], chances.clip(self._threshold), chances.clip(0, below))
        yield 2 * targets + answers, 1.0
        yield 0, chances[:, 1] - 0.5
        yield 0, (chances[:, 1] - targets) ** 2 - 0.5
        yield from self._binned_entries(chances, targets)

    def _metrics(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        answers, binned = noise.redraw(tables[0]), self._binned(tables, noise)
        risks, errors = (noise.redraw(table)[:, 0] for table in tables[1:3])
        # Least squares spreads each disagreement between the two tables evenly over its cells.
        sides = np.split(
            binned.counts[:, 0], [np.searchsorted(self._edges, self._threshold)], axis=2
        )
        for answer, bins in enumerate(sides):
            excess = (answers[..., answer] - bins.sum(axis=2)) / (1 + bins.shape[2])
            answers[..., answer] -= excess
            bins += excess[..., None]
        (right_no, wrong_yes), (wrong_no, right_yes) = answers.transpose(1, 2, 0)
        count, events = answers.sum(axis=(1, 2)), wrong_no + right_yes
        return {
            "count": estimate(count, 0, np.inf),
            "accuracy": rate(right_no + right_yes, count),
            "auc": binned.auc(),
            "auprc": binned.average_precision(),
            "mean_risk": rate(risks + count / 2, count),
            "observed_rate": rate(events, count),
            "brier": rate(errors + count / 2, count),
            "calibration_slope": binned.calibration_slope(),
            "sensitivity": rate(right_yes, events),
            "specificity": rate(right_no, count - events),
            "ppv": rate(right_yes, right_yes + wrong_yes),
            "npv": rate(right_no, right_no + wrong_no),
            "calibration": binned.calibration(),
        }

    def summarise(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        return super().summarise(tables, noise) | {"decision_threshold": self.plan.task.yes_from}


class ManyClassEvaluation(_OfChances):
    def __init__(self, plan: Plan) -> None:
        # Rows, rows right less rows wrong, and squared errors as a share of the most, less a half.
        super().__init__(plan, [NoisedCells((1,)), NoisedCells((1,)), NoisedCells((1,), 0.5)])
        self._most_error = 1 if self._multilabel else 2

    def _entries(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        chances = self._task.chances(outputs)
        if self._multilabel:
            errors = np.square(chances - targets).mean(axis=1)
        else:
            errors = np.square(chances).sum(1) + 1 - 2 * chances[np.arange(len(targets)), targets]
        yield 0, 1.0
        yield 0, self._margins(outputs, targets)
        yield 0, errors / self._most_error - 0.5
        yield from self._binned_entries(chances, targets)

    def _metrics(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        count, margin, errors = (noise.redraw(table)[:, 0] for table in tables[:3])
        metrics: dict[str, Any] = {
            "count": noise.count(count[0]),
            "accuracy": ratio((count + margin) / 2, count),
            "brier": ratio(self._most_error * (errors + count / 2), count, 0, self._most_error),
        }
        if not self._outcomes:
            return metrics
        binned = self._binned(tables, noise)
        return metrics | {
            "auc": binned.auc(),
            "auprc": binned.average_precision(),
            "calibration_slope": binned.calibration_slope(),
            "calibration": binned.calibration(),
        }


class FirstLayoutEvaluation(_OfChances):
    """The tables of a plan that 0.1.0 stored, for any number of classes."""

    offset_truths = 1

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, [NoisedCells((1,))] * 2)

    def _entries(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        yield 0, 1.0
        yield 0, self._margins(outputs, targets)
        yield from self._binned_entries(self._task.chances(outputs), targets)

    def _metrics(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        count, margin = (noise.redraw(table)[:, 0] for table in tables[:2])
        metrics: dict[str, Any] = {
            "count": noise.count(count[0]),
            "accuracy": ratio((count + margin) / 2, count),
        }
        if self._outcomes:
            binned = self._binned(tables, noise)
            metrics |= {"auc": binned.auc(ties=True), "calibration": binned.calibration()}
        return metrics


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


class SurvivalEvaluation(_ByGroup):
    """Events against those that the model expects during each record's own follow-up.

    A record is followed only until its summed hazard reaches 1. That bounds what it adds, and a
    right model's ratio stays 1, which clipping the hazard alone would raise.
    """

    def __init__(self, plan: Plan) -> None:
        self._task = Survival(plan.task)
        # Rows without an event, with one after the hazard reached 1, and with one before.
        super().__init__(plan, [NoisedCells((3,)), NoisedCells((1,))])

    def _entries(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        expected = (self._task.lived(targets) * self._task.hazards(outputs)).sum(axis=1)
        yield self._task.groups(targets) * (1 + (expected <= 1)), 1.0
        yield 0, np.minimum(expected, 1)

    def _metrics(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        counts, expected = map(noise.redraw, tables)
        return {
            "count": estimate(counts.sum(axis=1), 0, np.inf),
            "events": estimate(counts[:, 1:].sum(axis=1), 0, np.inf),
            "observed_to_expected": ratio(counts[:, 2], expected[:, 0], 0, np.inf),
        }


class MeansEvaluation(_ByGroup):
    """For a task that names its own bounded means."""

    def __init__(self, plan: Plan) -> None:
        self._task = task_for(plan.task)
        super().__init__(plan, [NoisedCells((1,)), *MEAN_TABLES * len(self._task.means)])

    def _entries(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Entries]:
        yield 0, 1.0
        for mean in self._task.bounded(outputs, targets):
            yield from _mean_entries(mean)

    def _metrics(self, tables: list[np.ndarray], noise: CellNoise) -> dict[str, Any]:
        found: dict[str, Any] = {"count": noise.count(tables[0][0])}
        for at, (name, most) in enumerate(self._task.means.items()):
            found[name] = _mean(tables[1 + 2 * at : 3 + 2 * at], noise, most)
        if self.plan.task.kind == "next-token":
            loss = found["loss"]
            found["perplexity"] = loss and {end: math.exp(value) for end, value in loss.items()}
        return found


def _mean_entries(mean: Mean) -> Iterator[Entries]:
    weights = np.clip(mean.weights, 0.0, 1.0)
    yield 0, weights
    yield 0, weights * (mean.values.clip(0, 1) - 0.5)


def _mean(tables: list[np.ndarray], noise: CellNoise, most: float = 1.0) -> Any:
    weights, centred = (noise.redraw(table)[:, 0] for table in tables)
    share: Any = rate(centred + weights / 2, weights)
    return share and {end: most * value for end, value in share.items()}


def _without_last_features(inputs: Inputs, width: int) -> Inputs:
    if not isinstance(inputs, dict):
        return inputs[:, :-width]
    rest = inputs | {"features": inputs["features"][:, :-width]}
    rest = {name: array for name, array in rest.items() if array.shape[1]}
    return rest if len(rest) > 1 else next(iter(rest.values()))
