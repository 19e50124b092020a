"""Any plan can carry a study: what only training needs is dropped from it."""

from typing import Any

from pydantic import ValidationError

from veilfed.errors import VeilfedError
from veilfed.plan.descriptive import KaplanMeierPlan
from veilfed.plan.model import ModelPlan
from veilfed.plan.plan import Plan
from veilfed.plan.regression import CoxPlan, GlmPlan
from veilfed.plan.studies import MAX_GROUPS, EvaluationPlan
from veilfed.plan.task import Column, TaskPlan

_KEPT_KEYS = {
    "training": {"device"},
    "privacy": {"enabled", "epsilon", "delta", "noise", "max_rows"},
    "aggregation": {"protection", "key_holder", "colluders", "min_sites"},
}


def as_study(plan: Plan) -> Plan:
    """A plan that trains is returned as it is, and so is one that has been through here before."""
    if plan.study_table is None:
        return plan
    if sum(table is not None for table in (plan.statistics, plan.evaluation, plan.study)) > 1:
        raise VeilfedError("A plan has one of [statistics], [evaluation] and [study]. Keep one.")
    if plan.unit == "site":
        raise VeilfedError('A study cannot hide a whole site. Remove privacy.unit = "site".')
    if plan.evaluation and plan.model.weights is None:
        raise VeilfedError(
            'An evaluation needs a model: give --model RUN, or add weights = "FILE" under [model].'
        )
    changes: dict[str, Any] = {"rounds": plan.study.queries if plan.study else 1, "site_models": {}}
    for name, keys in _KEPT_KEYS.items():
        # A threshold that was chosen for a smaller cohort is not safe for all sites.
        table, kept = getattr(plan, name), keys - {"min_sites"} if plan.aggregation.cohort else keys
        changes[name] = table.model_validate(table.model_dump(include=kept, exclude_unset=True))
    if plan.evaluation:
        changes["task"] = _with_subgroup(plan.task, plan.evaluation)
        changes["model"] = plan.model.model_copy(update={"fresh": ()})
    else:
        changes |= {
            "task": _with_strict_outcome(invertible(plan.task), plan),
            "model": ModelPlan.model_validate({}),
        }
    return plan.model_copy(update=changes).with_values("simulation", validation=0.0)


def stored_text(plan: Plan) -> str:
    """With every default written out, but for the keys that a study does not read."""
    unread: dict[str, Any] = {}
    if plan.study_table:
        unread = {n: vars(getattr(plan, n)).keys() - keys for n, keys in _KEPT_KEYS.items()}
        unread |= dict.fromkeys(["site_models", *["model"] * (plan.evaluation is None)], True)
    return plan.model_dump_json(indent=2, exclude=unread) + "\n"


def model_task(plan: Plan) -> TaskPlan:
    """The task as the evaluated model knows it: without a column that only forms subgroups."""
    assert plan.evaluation
    extra = plan.evaluation.by if plan.evaluation.categories else None
    columns = {name: column for name, column in plan.task.columns.items() if name != extra}
    return plan.task.model_copy(update={"columns": columns})


def invertible(task: TaskPlan) -> TaskPlan:
    """Encode numbers so that a value, and whether it is missing, can be read back."""
    plain = {"typical": None, "flag_missing": True}
    columns = {
        name: column.model_copy(update=plain) if column.range else column
        for name, column in task.columns.items()
    }
    return task.model_copy(update={"columns": columns})


def _with_strict_outcome(task: TaskPlan, plan: Plan) -> TaskPlan:
    """Events that are coded 1 and 2, and read as 0 and 1, would give a sure and wrong answer."""
    study, name = plan.study, None
    if isinstance(study, CoxPlan | KaplanMeierPlan):
        name = study.event
    elif isinstance(study, GlmPlan) and study.family == "binomial":
        name = study.named_columns()[0]
    column = task.columns.get(name or "")
    if column is None or "strict" in column.model_fields_set:
        return task
    strict = column.model_copy(update={"strict": True})
    return task.model_copy(update={"columns": task.columns | {name: strict}})


def _with_subgroup(task: TaskPlan, evaluation: EvaluationPlan) -> TaskPlan:
    by = evaluation.by
    if by is None:
        return task
    if not task.columns:
        raise VeilfedError("evaluation.by names a column, but this task's records are arrays.")
    if evaluation.categories:
        try:
            extra = Column(categories=evaluation.categories)
            if task.columns.get(by, extra) != extra:
                raise VeilfedError(f"{by!r} is in [task.columns]. Remove evaluation.categories.")
            fields = task.model_dump(exclude_unset=True)
            task = TaskPlan.model_validate(fields | {"columns": task.columns | {by: extra}})
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise VeilfedError(f"evaluation.by is {by!r}, but {reason}.") from None
    if by not in task.columns:
        raise VeilfedError(
            f"evaluation.by is {by!r}, which is not in [task.columns]. For a column that the "
            "model does not read, list its values as evaluation.categories."
        )
    if not 0 < len(task.columns[by].categories or []) <= MAX_GROUPS:
        raise VeilfedError(f"evaluation.by must name a column with 1 to {MAX_GROUPS} categories.")
    return task
