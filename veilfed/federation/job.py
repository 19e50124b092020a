"""All that every party works out for itself from the agreement, and what it does with a sum."""

import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from secure_agg.errors import Aborted
from veilfed.agreement.agreement import Agreement
from veilfed.federation.attempt import WEIGHT_UNITS, Attempt
from veilfed.federation.noise import noise_for
from veilfed.federation.noise.base import Noise
from veilfed.workloads.base import RoundSum, Shape, State, Workload
from veilfed.workloads.registry import workload_for

# Longer signed messages are checked afresh, so that a peer cannot fill our memory with them.
REMEMBERED_BYTES = 4096


class Job:
    def __init__(self, agreement: Agreement, workload: Workload) -> None:
        self.agreement, self.workload = agreement, workload
        self.terms, self.plan = workload.terms, agreement.plan
        self.noise: Noise = noise_for(workload)
        self._verify_once = lru_cache(maxsize=512)(agreement.roster.verify)

    def attempt(
        self, when: tuple[int, int], cohort: Sequence[str], state: bytes, shape: Shape
    ) -> Attempt:
        return Attempt(self.agreement.digest, when, cohort, state, shape, self.workload)

    def apply_sum(
        self,
        state: State,
        attempt: Attempt,
        weights: Mapping[str, int],
        total: np.ndarray,
    ) -> tuple[State, int]:
        """The next state, and how many sites overflowed. `weights` are the survivors' signed ones.

        The coordinator calls this or, where it may not see the sum, a site.
        """
        grid = self.noise.grid(attempt, state)
        summed = attempt.decode(total, grid)
        if summed.weight != sum(weights.values()):
            raise Aborted("The unmasked weight total is not the one that the signed signals give.")
        round_sum = RoundSum(
            attempt.round,
            list(weights),
            summed.values,
            self.noise.divisor(attempt) * (summed.weight / WEIGHT_UNITS),
            tuple(scalar * WEIGHT_UNITS / summed.weight for scalar in summed.scalars),
            self.noise.next_bound(grid, summed, list(weights.values())),
        )
        return self.workload.apply(state, round_sum), summed.overflowed

    def verify(self, site: str, message: bytes, signature: bytes) -> None:
        """Simulated parties share a job, and each checks the same signatures."""
        small = len(site) + len(message) + len(signature) <= REMEMBERED_BYTES
        (self._verify_once if small else self.agreement.roster.verify)(site, message, signature)


def job_for(
    agreement: Agreement, model: Any = None, loss: Any = None, site: str | None = None
) -> Job:
    """`site` is the deployed site that will compute with it. Make it last: torch loads slowly."""
    workload = workload_for(agreement, model, loss, site)
    for note in workload.notes if site or agreement.simulated else ():
        logging.getLogger("veilfed.models").warning("%s", note)
    return Job(agreement, workload)
