"""Statistics, evaluation and the user's own studies, with simulated sites."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veilfed.agreement.agreement import Agreement
from veilfed.agreement.pinned_files import check_backbone
from veilfed.agreement.run_folder import RunFolder
from veilfed.errors import VeilfedError
from veilfed.plan.as_study import model_task
from veilfed.plan.loading import MODEL_SOURCES, PlanSource, load_plan
from veilfed.plan.plan import Plan
from veilfed.plan.task import TaskPlan
from veilfed.reports.evaluation import Evaluation
from veilfed.reports.study_result import StudyResult
from veilfed.reports.summary import RunResult
from veilfed.simulation.simulation import simulate
from veilfed.workloads.study_results import read_results, result_file

log = logging.getLogger(__name__)


def run_study(
    plan: PlanSource,
    out: Path | str | None = None,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
) -> RunResult:
    """Run the plan's [study] at simulated sites, and return what `read_results` gives."""
    loaded = load_plan(plan, overrides)
    if loaded.study is None:
        raise VeilfedError('The plan has no [study] table. Add one, with name = "module:Class".')
    results = _simulate(loaded, out, seed=seed, data=data)
    return results if loaded.own_study else StudyResult(results, results.folder)


def statistics(
    plan: PlanSource,
    out: Path | str | None = None,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
) -> RunResult:
    """Count the columns of the plan's data at simulated sites, and return the estimates.

    Any plan will do: without a [statistics] table, its defaults apply. `out` becomes a run folder.
    """
    loaded = load_plan(plan, overrides, with_table="statistics")
    return _simulate(loaded, out, seed=seed, data=data)


def evaluate(
    plan: PlanSource,
    out: Path | str | None = None,
    *,
    model: Path | str | None = None,
    module: Any = None,
    by: str | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
    test: Any = None,
) -> Evaluation:
    """Measure a model on simulated sites' held-out records, and return the estimates.

    `model` is a run folder or a weights file, and by default the plan's `model.weights`. With a
    simulated run's folder the seed defaults to that run's, which holds out the same records. A run
    that trained an `nn.Module` from Python needs it again, as `module`.
    """
    if not isinstance(model, str | os.PathLike | None):
        raise VeilfedError("model is the trained run's folder. Give an nn.Module as module=.")
    changes, trained = dict(overrides or {}), None
    if model is not None and Path(model).is_dir():
        trained, model = trained_run(RunFolder(Path(model)))
        seed = trained.seed if seed is None else seed
    if model is not None:
        changes["model.weights"] = Path(model).absolute()
    if by is not None:
        changes["evaluation.by"] = by
    loaded = load_plan(plan, changes, with_table="evaluation")
    if (
        trained
        and trained.plan.model.name == "module"
        and module is None
        and not loaded.model.factory
    ):
        raise VeilfedError(
            "This run trained an nn.Module that was given in Python. Pass it again, as module=..."
        )
    if trained:
        loaded = for_trained(loaded, trained)
    if test is None and not loaded.simulation.test and (not trained or seed != trained.seed):
        log.warning(
            "With no simulation.test, a fifth of the data is drawn to evaluate on. If the model "
            "was trained on this data under another seed, the figures flatter it."
        )
    results = _simulate(loaded, out, seed=seed, data=data, test=test, model=module)
    return Evaluation(results, results.folder)


def for_trained(evaluation: Plan, trained: Agreement) -> Plan:
    _check_same_encoding(model_task(evaluation), trained.plan.task)
    check_backbone(evaluation, trained.plan, trained.files)
    return load_plan(evaluation, _filled_in(evaluation, trained.plan))


def _filled_in(plan: Plan, trained: Plan) -> dict[str, Any]:
    """The built-in model and the decision rule that the run had, where the plan leaves them out."""
    found, model, task = dict[str, Any](), plan.model, plan.task
    if trained.model.name not in (None, "module") and not model.is_loaded:
        chosen = trained.model.model_dump(include=set(MODEL_SOURCES["name"]), exclude_none=True)
        stated = model.model_dump(exclude_unset=True)
        found["model"] = chosen | stated if model.name in (None, trained.model.name) else stated
    if not (task.decision_threshold or task.decision_weights):
        found["task.decision_threshold"] = trained.task.decision_threshold
        found["task.decision_weights"] = trained.task.decision_weights
    return found


def trained_run(folder: RunFolder) -> tuple[Agreement, Path]:
    agreement = folder.read_agreement()
    if agreement.plan.study_table:
        raise VeilfedError(
            f"{folder.path} holds a study, not a model. Give the folder of a training run."
        )
    return agreement, result_file(folder)


def _check_same_encoding(task: TaskPlan, trained: TaskPlan) -> None:
    """The weights would load all the same, and give meaningless figures."""
    differences = [
        k for k in ("kind", "classes", "range", "times") if getattr(task, k) != getattr(trained, k)
    ]
    for key in ("columns", "ranges"):  # their order counts too
        first, second = (list((getattr(each, key) or {}).items()) for each in (task, trained))
        differences += [key] * (first != second)
    if differences:
        raise VeilfedError(
            f"task.{differences[0]} in the plan is not what the model was trained with. "
            "Give the plan of that run."
        )


def _simulate(plan: Plan, out: Path | str | None, **arguments: Any) -> RunResult:
    folder = simulate(plan, out, **arguments).folder
    return RunResult(read_results(folder, plan), folder)
