"""What the coordinator's log says of a finished round, from the survivors' signed entries."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dp.ledger import Entry
from feddaaw.signals import accuracy_from_counts
from veilfed.data.tasks import Task


def round_results(task: Task, spends: Mapping[str, Entry]) -> dict[str, Any]:
    total = sum(spend["weight"] for spend in spends.values()) or 1.0
    return {
        "weights": {site: spend["weight"] / total for site, spend in spends.items()},
        "validation_accuracy": _validation_accuracy(task, spends.values()),
    }


def _validation_accuracy(task: Task, spends: Iterable[Entry]) -> float | None:
    """Noised, and of the model that the round began with; None if no site scored that model.

    The counts are added first: a small site's own accuracy is drawn towards chance by its noise.
    """
    scored = [
        (signals["counts"], release["noise_multiplier"])
        for spend in spends
        for release in spend["releases"]
        if release["records"] == "validation"
        and (signals := spend["signals"]).get("accuracy") is not None
        and signals["scored"] == "received"
        and len(signals["counts"] or ()) == task.group_count
    ]
    if not scored:
        return None
    counts, noises = zip(*scored, strict=True)
    accuracy, _, _ = accuracy_from_counts(np.sum(counts, axis=0), math.hypot(*noises), task.chance)
    return min(max(accuracy, 0.0), 1.0)
