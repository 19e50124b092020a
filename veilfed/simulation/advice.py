"""Warnings for a simulation that runs, but probably not as its author meant."""

from collections.abc import Iterator, Mapping
from typing import Any

from veilfed.agreement.terms import RunTerms
from veilfed.data.tasks import task_for
from veilfed.plan.model import LEAST_IMAGE_SIDE, MOST_IMAGE_CHANNELS
from veilfed.plan.plan import Plan
from veilfed.reports.description import plan_warnings

# A model that beats guessing by less than this share has learnt next to nothing.
GUESSING_MARGIN = 0.04
SELDOM_FOUND = 0.2
_SGD_KEYS = ("clip", "score_share", "validation_share", "validate_every")
_COMPRESSOR_KEYS = {"keep": ("random-k", "top-k"), "rank": ("low-rank",), "sign_step": ("sign",)}


def idle_keys(plan: Plan) -> list[str]:
    """Keys that the user's plan states to no effect. A sweep may need them, so they are allowed."""
    aggregation, partition, found = plan.aggregation, plan.simulation.partition, []
    if "alpha" in partition.model_fields_set and partition.kind in ("iid", "column"):
        found.append('simulation.partition.alpha has no effect without a kind such as "dirichlet".')
    for key, users in _COMPRESSOR_KEYS.items():
        if key in aggregation.model_fields_set and aggregation.compression not in users:
            found.append(f'aggregation.{key} has no effect without compression = "{users[0]}".')
    if "max_age" in aggregation.model_fields_set and not aggregation.asynchronous:
        found.append("aggregation.max_age has no effect without asynchronous = true.")
    if "draw" in aggregation.model_fields_set and (
        aggregation.asynchronous or not aggregation.cohort
    ):
        found.append("aggregation.draw has no effect without a cohort, or in asynchronous rounds.")
    if plan.privacy.score_share and not plan.clips_units:
        found.append('privacy.score_share has no effect without privacy, or with unit = "site".')
    if plan.model.name == "additive" and not plan.study_table:
        unread = plan.training.model_fields_set - {"calibration_rounds", "evaluate_every"}
        keys = [f"training.{key}" for key in sorted(unread)]
        keys += [f"privacy.{key}" for key in _SGD_KEYS if key in plan.privacy.model_fields_set]
        found += [f"{key} has no effect on an additive model." for key in keys]
    return found


def before_training(terms: RunTerms) -> Iterator[str]:
    plan = terms.plan
    if terms.private:
        yield from plan_warnings(terms, terms.distinct_sites())
    if plan.study_table:
        return
    if terms.asynchronous and terms.quorum.min_sites == len(terms.sizes):
        yield "Each sum needs every site, so asynchronous rounds wait for the slowest too."
    if plan.simulation.test is not None and plan.simulation.test == plan.simulation.data:
        yield (
            "simulation.test is the training data, so the test figures flatter the model. "
            "Leave it out, and a fifth is held out."
        )
    if plan.model.name == "mlp" and _looks_channels_last(plan.task.shape):
        yield (
            f"Records of shape {plan.task.shape} look like images with the channels last. The "
            "image models need them first: x.transpose(0, 3, 1, 2)."
        )


def after_training(terms: RunTerms, summary: Mapping[str, Any]) -> Iterator[str]:
    plan = terms.plan
    if plan.study_table:
        return
    failed = summary["failed_attempts"]
    if summary["rounds"] < plan.rounds and (failed or terms.asynchronous) and terms.private:
        cause = "Failed attempts used up the sites'" if failed else "Fast sites used up their"
        yield (
            f"{cause} {terms.cap:,} "
            "releases. Raise privacy.max_releases, which adds noise to each, or have more sites."
        )
    # With personal models, the global one may lack the layers that stay at the sites.
    if summary["rounds"] and not summary["personal_tests"] and _only_guesses(plan, summary["test"]):
        yield f"On the test records the model does no better than guessing. {_remedy(plan)}"
    elif plan.task.yes_from and plan.task.kind == "classification":
        no, yes = plan.task.classes or []
        for name, metric, remedy in (yes, "sensitivity", "lower"), (no, "specificity", "raise"):
            if summary["test"].get(metric, 1) < SELDOM_FOUND:
                yield (
                    f"The model seldom answers {name!r}. To find more such cases, {remedy} "
                    f"task.decision_threshold, which is the chance of {yes!r} from which that is "
                    "the answer, or use predict --threshold."
                )


def _looks_channels_last(shape: object) -> bool:
    if not (isinstance(shape, tuple) and len(shape) == 3):
        return False
    return bool(shape[2] <= MOST_IMAGE_CHANNELS and min(shape[:2]) >= LEAST_IMAGE_SIDE)


def _only_guesses(plan: Plan, test: Mapping[str, float]) -> bool:
    if plan.task.is_dense:
        return test.get("dice", 1) < GUESSING_MARGIN
    if plan.task.kind == "regression":
        return test.get("relative_mse", 0) > 1 - GUESSING_MARGIN
    # A sound model of a rare outcome can give everyone the same answer, and still rank well.
    if (ranking := test.get("c_index", test.get("auc"))) is not None:
        return ranking < 0.5 + 2 * GUESSING_MARGIN
    return test.get("balanced_accuracy", 1) < task_for(plan.task).chance * (1 + GUESSING_MARGIN)


def _remedy(plan: Plan) -> str:
    settings = "the ranges" if plan.model.name == "additive" else "the learning rate"
    remedies = [f"Check {settings}, the number of rounds and each site's labels."]
    if plan.privacy.enabled:
        remedies.append("`veilfed budget` says whether the noise is too much for these sites.")
    return " ".join(remedies)
