"""Turns a researcher's questions into plans. A subclass says how a plan is run."""

import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veilfed.agreement.run_folder import RunFolder
from veilfed.data.column_draft import leak_by_name
from veilfed.errors import VeilfedError, one_kind_of_error
from veilfed.plan.loading import PlanSource, load_plan, plain, read_toml
from veilfed.plan.plan import Plan
from veilfed.plan.studies import BuiltInStudyPlan
from veilfed.plan.where import columns_in, parse_where
from veilfed.reports.study_result import StudyResult, read_study
from veilfed.reports.summary import RunResult, Summary
from veilfed.workloads.study_results import result_file

if TYPE_CHECKING:
    from veilfed.reports.forecast import Forecast

log = logging.getLogger(__name__)

Folder = Path | str | None


class Federation(ABC):
    """Each method is one run, with a budget and a folder of its own. They all take:

    - `epsilon`, by default 3. `math.inf` turns privacy off.
    - `noise`, "local" or "shared".
    - `where`, a filter over one record, such as "age >= 65 and sex == 'F'".
    - `out`, the run's folder, by default a new one under `runs`.

    A study takes any further key of its [study] table as a keyword. With `forecast=True` it
    spends nothing, and gives what `veilfed.budget` would in place of a result.
    """

    def __init__(
        self, columns: Mapping[str, Any], id: str | None, overrides: Mapping[str, Any] | None
    ) -> None:
        if not (isinstance(columns, Mapping) and columns):
            raise VeilfedError(
                'Give columns as a dict, such as {"age": {"range": [18, 100]}, '
                '"sex": {"categories": ["F", "M"]}}.'
            )
        self._overrides = {**(overrides or {}), **({"task.id": id} if id else {})}
        load_plan({"task": {"columns": columns}, "statistics": {}}, self._overrides)
        self.columns = {name: _stated(column) for name, column in columns.items()}
        # By the digest of each training run: its plan.
        self._trained: dict[str, Plan] = {}

    def describe(
        self, columns: Sequence[str] | str | None = None, by: str | None = None, **options: Any
    ) -> StudyResult:
        """A paper's first table: counts, percentages, means, deviations, quantiles, missing
        values and, between the groups of `by`, standardised differences."""
        names = [columns] if isinstance(columns, str) else columns
        return self._study(
            "describe", columns=None if names is None else list(names), by=by, **options
        )

    def crosstab(self, row: str, column: str, **options: Any) -> StudyResult:
        """Counts of each pair, percentages within each row, and a test of independence."""
        return self._study("crosstab", row=row, column=column, **options)

    def glm(self, formula: str, family: str = "gaussian", **options: Any) -> StudyResult:
        """A regression such as "died ~ age + sex": "gaussian", "binomial" or "poisson"."""
        return self._study("glm", formula=formula, family=family, **options)

    def kaplan_meier(
        self, time: str, event: str, by: str | None = None, **options: Any
    ) -> StudyResult:
        """Survival curves with bands and, between the groups of `by`, a log-rank test."""
        return self._study("kaplan_meier", time=time, event=event, by=by, **options)

    def cox(self, formula: str, time: str, event: str, **options: Any) -> StudyResult:
        """Hazard ratios for inputs such as "age + sex"."""
        return self._study("cox", formula=formula, time=time, event=event, **options)

    @one_kind_of_error()
    def train(
        self,
        plan: PlanSource,
        *,
        epsilon: float | None = None,
        noise: str | None = None,
        where: str | None = None,
        out: Folder = None,
    ) -> Summary:
        """Train the plan's model. What its [task] leaves out comes from this object's columns."""
        changes = self._changes(epsilon, noise) | self._filter(where)
        loaded = load_plan(plan, self._task_keys(plan) | changes)
        if loaded.study_table:
            raise VeilfedError("This plan holds a study, and trains nothing. Remove that table.")
        summary = self._train(loaded, out)
        self._trained[RunFolder(summary.folder).read_agreement().digest] = loaded
        return summary

    @one_kind_of_error()
    def evaluate(
        self,
        result: Summary | Path | str,
        by: str | None = None,
        *,
        epsilon: float | None = None,
        noise: str | None = None,
        where: str | None = None,
        out: Folder = None,
    ) -> RunResult:
        """Measure a trained model on the records that its training held out.

        The budget and the filter are by default those of the training.
        """
        if not isinstance(result, str | os.PathLike):
            raise VeilfedError("Give evaluate what train returned, or that run's folder.")
        folder = RunFolder(Path(result))
        agreement = folder.read_agreement()
        if agreement.plan.study_table:
            raise VeilfedError(f"{folder.path} holds a study, not a model. Give a training run.")
        plan = self._trained.get(agreement.digest, agreement.plan)
        asked: dict[str, Any] = {"by": by}
        if by in self.columns and by not in plan.task.columns:
            asked["categories"] = self.columns[by].get("categories")
        changes = {"evaluation": asked, "model.weights": result_file(folder).absolute()}
        loaded = load_plan(plan, changes | self._changes(epsilon, noise) | self._filter(where))
        return self._evaluate(loaded, folder, out)

    @abstractmethod
    def _run_study(self, plan: Plan, out: Folder) -> Path:
        """Returns the folder of the finished run."""

    @abstractmethod
    def _forecast(self, plan: Plan) -> "Forecast": ...

    @abstractmethod
    def _train(self, plan: Plan, out: Folder) -> Summary: ...

    @abstractmethod
    def _evaluate(self, plan: Plan, trained: RunFolder, out: Folder) -> RunResult: ...

    @one_kind_of_error()
    def _study(
        self,
        name: str,
        /,
        epsilon: float | None = None,
        noise: str | None = None,
        out: Folder = None,
        forecast: bool = False,
        **keys: Any,
    ) -> Any:
        tables = {"task": {"columns": self.columns}, "study": keys | {"name": name}}
        plan = _with_needed_columns(load_plan(tables, self._changes(epsilon, noise)))
        if forecast:
            return self._forecast(plan)
        result = read_study(self._run_study(plan, out))
        if result.declined:
            log.warning("%s gives no figures. %s", name, result.declined)
        return result

    def _changes(self, epsilon: float | None, noise: str | None) -> dict[str, Any]:
        changes = dict(self._overrides)
        if epsilon == math.inf:
            changes["privacy.enabled"] = False
        elif epsilon is not None:
            changes |= {"privacy.enabled": True, "privacy.epsilon": epsilon}
        return changes | ({} if noise is None else {"privacy.noise": noise})

    def _filter(self, where: str | None) -> dict[str, Any]:
        if where is None:
            return {}
        try:
            named = columns_in(parse_where(str(where)))
        except ValueError as error:
            raise VeilfedError(f"where: {error}.") from None
        # With a wrong name all are kept, so that the error can list them.
        names = named if set(named) <= self.columns.keys() else self.columns
        return {"filter": {"where": where, "columns": {n: self.columns[n] for n in names}}}

    def _task_keys(self, plan: PlanSource) -> dict[str, Any]:
        """The label's classes or range, and the inputs, where the plan does not state them."""
        task = _stated_tables(plan).get("task", {})
        if not isinstance(task, dict) or task.get("shape"):
            return {}
        keys: dict[str, Any] = {}
        label = self.columns.get(str(task.get("label")), {})
        if not {"classes", "range", "thresholds"} & task.keys() and label:
            keys["missing"] = label.get("missing", [])
            if "categories" in label:
                keys["classes"] = label["categories"]
            elif "range" in label:
                keys |= {"kind": "regression", "range": label["range"]}
        if not task.get("columns"):
            outcomes = [task.get(key) for key in ("label", "time", "event")]
            if task.get("kind") == "multilabel" and not task.get("label"):
                outcomes += task.get("classes") or []
            keys["columns"] = {n: c for n, c in self.columns.items() if n not in outcomes}
            for name in list(keys["columns"]) if task.get("label") else ():
                if leak := leak_by_name(name, str(task["label"])):
                    log.warning("%r is left out, as it %s.", name, leak)
                    del keys["columns"][name]
        return {f"task.{key}": value for key, value in keys.items() if not task.get(key)}


def _stated_tables(plan: PlanSource) -> dict[str, Any]:
    """What a plan says, before any check that it is complete."""
    if isinstance(plan, Plan):
        return plan.model_dump(exclude_unset=True)
    if isinstance(plan, Mapping):
        return plain(plan)
    if not isinstance(plan, str | os.PathLike):
        raise VeilfedError('Give a plan: a file, or a dict such as {"task": {"label": "died"}}.')
    if "\n" not in os.fspath(plan):
        return read_toml(Path(plan))
    return load_plan(plan).model_dump(exclude_unset=True)


def _stated(column: Any) -> dict[str, Any]:
    return plain(column) if isinstance(column, Mapping) else column.model_dump(exclude_unset=True)


def _with_needed_columns(plan: Plan) -> Plan:
    """Sites read no column that the question does not name. A wrong name keeps them all, so that
    the error can list them."""
    assert isinstance(plan.study, BuiltInStudyPlan)
    if (named := plan.study.named_columns()) is None:
        return plan
    needed = {*named, *(columns_in(parse_where(plan.study.where)) if plan.study.where else ())}
    if not needed or needed - plan.task.columns.keys():
        return plan
    columns = {name: column for name, column in plan.task.columns.items() if name in needed}
    return plan.with_values("task", columns=columns)
