"""A plan that counts is one round, in which every site sums over all of its records once."""

from pydantic import ValidationError

from veilfed.errors import VeilfedError
from veilfed.plan.model import ModelPlan
from veilfed.plan.plan import Plan
from veilfed.plan.settings import AggregationPlan, TrainingPlan
from veilfed.plan.studies import MAX_GROUPS, EvaluationPlan
from veilfed.plan.task import Column, TaskPlan

# No declared size is larger, so the sampling rate is 1.
EVERY_RECORD = 10**9


def as_one_sum(plan: Plan) -> Plan:
    """Replace what only training needs, so that a training plan can also be used for counting.

    A plan that trains is returned as it is, and so is one that has been through here before.
    """
    counting = plan.statistics or plan.evaluation
    if counting is None:
        return plan
    if plan.statistics and plan.evaluation:
        raise VeilfedError("A plan has [statistics] or [evaluation], not both. Remove one.")
    if plan.unit == "site":
        raise VeilfedError('Counts cannot hide a whole site. Remove privacy.unit = "site".')
    if plan.evaluation and plan.model.weights is None:
        raise VeilfedError(
            'An evaluation needs a model: give --model RUN, or add weights = "FILE" under [model].'
        )
    kept = {"protection", "key_holder", "colluders"}
    # A threshold that was chosen for a smaller cohort is not safe for all sites.
    kept |= set() if plan.aggregation.cohort else {"min_sites"}
    aggregation = plan.aggregation.model_dump(include=kept) | {"strategy": "fedavg"}
    # The learning rate plays no part, but stating one turns off the defaults for training.
    training = {"local_steps": 1, "batch_size": EVERY_RECORD, "learning_rate": 1}
    changes = {
        "rounds": 1,
        "aggregation": AggregationPlan.model_validate(aggregation),
        "training": TrainingPlan.model_validate(training | {"device": plan.training.device}),
        "site_models": {},
    }
    if plan.evaluation:
        changes["task"] = _with_subgroup(plan.task, plan.evaluation)
        changes["model"] = plan.model.model_copy(update={"fresh": ()})
    else:
        changes |= {"task": _invertible(plan.task), "model": ModelPlan.model_validate({})}
    return (
        plan.model_copy(update=changes)
        .with_values("privacy", clip=1.0, validation_share=0.0, max_releases=counting.attempts)
        .with_values("simulation", validation=0.0)
    )


def model_task(plan: Plan) -> TaskPlan:
    """The task as the evaluated model knows it: without a column that only forms subgroups."""
    assert plan.evaluation
    extra = plan.evaluation.by if plan.evaluation.categories else None
    columns = {name: column for name, column in plan.task.columns.items() if name != extra}
    return plan.task.model_copy(update={"columns": columns})


def _invertible(task: TaskPlan) -> TaskPlan:
    """Encode numbers so that a value, and whether it is missing, can be read back."""
    plain = {"typical": None, "flag_missing": True}
    columns = {
        name: column.model_copy(update=plain) if column.range else column
        for name, column in task.columns.items()
    }
    return task.model_copy(update={"columns": columns})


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
