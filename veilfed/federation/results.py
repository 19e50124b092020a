"""What the coordinator's log says of a finished round, from the survivors' signed entries."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feddaaw.signals import accuracy_from_counts
from veilfed.federation.job import Job
from veilfed.federation.members import Member
from veilfed.federation.terms import site_terms


def round_results(job: Job, survivors: Sequence[Member]) -> dict[str, Any]:
    total = sum(member.spend["weight"] for member in survivors) or 1.0
    return {
        "weights": {member.name: member.spend["weight"] / total for member in survivors},
        "validation_accuracy": _validation_accuracy(job, survivors),
    }


def _validation_accuracy(job: Job, survivors: Sequence[Member]) -> float | None:
    """Noised, and of the model that the round began with; None if no site scored that model.

    The counts are added first: a small site's own accuracy is drawn towards chance by its noise.
    """
    counts = [
        signals["counts"]
        for signals in (member.spend["signals"] for member in survivors)
        if signals.get("accuracy") is not None
        and signals["scored"] == "received"
        and len(signals["counts"]) == job.task.group_count
    ]
    if not counts:
        return None
    validation = site_terms(job.plan, job.sizes, survivors[0].name).validation
    noise = validation.noise_std * math.sqrt(len(counts)) if validation else 0.0
    accuracy, _, _ = accuracy_from_counts(np.sum(counts, axis=0), noise, job.task.chance)
    return min(max(accuracy, 0.0), 1.0)
