"""Defaults that depend on the rest of the plan, or on the sites' declared sizes."""

import math
from collections.abc import Mapping
from typing import Any

from veilfed.plan.plan import Plan

EVALUATIONS = 50


def with_defaults(plan: Plan, sizes: Mapping[str, int]) -> Plan:
    """Fill in what the plan leaves unsaid, from public values alone."""
    mean_size = sum(sizes.values()) / len(sizes)
    suggested = _suggested_training(plan, mean_size)
    suggested["evaluate_every"] = math.ceil(plan.rounds / EVALUATIONS)
    stated = plan.training.model_fields_set
    return plan.with_values("training", **{k: v for k, v in suggested.items() if k not in stated})


def _suggested_training(plan: Plan, mean_size: float) -> dict[str, Any]:
    suggested: dict[str, Any] = {}
    if plan.privacy.noise == "shared" and plan.unit != "site":
        suggested["local_steps"] = 1
    if plan.training.optimizer == "adam":
        suggested["learning_rate"] = 0.01
    return suggested
