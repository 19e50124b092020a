"""What a site is left with when a run ends."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from veilfed.agreement.run_folder import RunFolder
from veilfed.federation.job import Job
from veilfed.workloads.training.strategies.learner import Learner


@dataclass(frozen=True)
class Outcome:
    rounds: int
    model: np.ndarray
    personal: np.ndarray | None


def save_outcome(
    job: Job, outcome: Outcome, folder: RunFolder, own_learner: Learner, secrets: Path | None = None
) -> None:
    """A personal model that was trained without DP goes in `secrets`, where the site has that."""
    folder.path.mkdir(parents=True, exist_ok=True)
    job.learner.save(outcome.model, folder.model)
    if outcome.personal is not None:
        private = job.strategy.personal == "private" and job.plan.privacy.enabled
        sharing = "within the run's guarantee" if private else "NOT FOR SHARING: trained without DP"
        place = folder if private or secrets is None else RunFolder(secrets)
        own_learner.save(outcome.personal, place.personal_model(private), {"privacy": sharing})
