"""What the coordinator's log says of a finished round, from the survivors' signed entries."""

from collections.abc import Sequence
from typing import Any

from veilfed.federation.job import Job
from veilfed.federation.members import Member


def round_results(job: Job, survivors: Sequence[Member]) -> dict[str, Any]:
    total = sum(member.spend["weight"] for member in survivors) or 1.0
    scored = [m for m in survivors if m.spend["signals"].get("scored") == "received"]
    scored = [m for m in scored if m.spend["signals"].get("accuracy") is not None]
    accuracy = None
    if scored:
        sizes = [job.sizes[member.name] for member in scored]
        accuracies = [member.spend["signals"]["accuracy"] for member in scored]
        mean = sum(size * value for size, value in zip(sizes, accuracies, strict=True)) / sum(sizes)
        accuracy = min(max(mean, 0.0), 1.0)
    return {
        "weights": {member.name: member.spend["weight"] / total for member in survivors},
        # Noised, and of the model that the round began with.
        "validation_accuracy": accuracy,
    }
