"""A site's weight. The site derives it, and whoever applies the sum derives it again."""

from collections.abc import Mapping
from typing import Any

from feddaaw.standing import Standing, update
from veilfed.agreement.terms import sampling_rate
from veilfed.federation.job import Attempt, Job
from veilfed.federation.vectors import WEIGHT_UNITS
from veilfed.workloads.training.signals import from_note, read_signal


class Weights:
    """The weights of one attempt. `notes` are the standings that the cohort signed."""

    def __init__(self, job: Job, attempt: Attempt, notes: Mapping[str, bytes]) -> None:
        self._job, self._round = job, attempt.round
        self._standings = {site: from_note(notes[site]) for site in attempt.cohort if site in notes}
        self._largest = max(attempt.cohort, key=job.sizes.__getitem__)

    def quality(self, site: str, signals: Any) -> float:
        return self._job.weighting.quality(*self._case(site, signals))

    def lowered_by(self, site: str, signals: Any) -> str | None:
        return self._job.weighting.lowered_by(*self._case(site, signals))

    def units(self, site: str, quality: float) -> int:
        """Quality times size share, in parts of `WEIGHT_UNITS`. The largest site has share 1."""
        job = self._job
        # An undivided sum of gradients carries the site's size, whatever the rule.
        by_size = job.plan.one_step_rounds or (job.weighting.uses_size and job.plan.unit != "site")
        share = job.sizes[site] / job.sizes[self._largest] if by_size else 1.0
        return max(1, round(quality * share * WEIGHT_UNITS))

    def divisor(self, total_units: int) -> float:
        """What turns the sum into the weighted mean."""
        job, total = self._job, total_units / WEIGHT_UNITS
        if job.plan.shares_noise and job.plan.one_step_rounds:
            rate = sampling_rate(job.plan, job.sizes, self._largest)
            return rate * job.sizes[self._largest] * total
        return total

    def _case(self, site: str, signals: Any) -> tuple[Standing, list[Standing], int]:
        own = update(self._standings[site], read_signal(signals))
        return own, list(self._standings.values()), self._round
