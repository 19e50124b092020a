"""Checks, divides and applies a sum. The coordinator calls this or, with encryption, a site."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dp.ledger import Entry
from feddaaw.errors import FeddaawError
from secure_agg.errors import Aborted
from secure_agg.fixed_point import next_bound
from veilfed.errors import VeilfedError
from veilfed.federation.job import Attempt, Job
from veilfed.federation.vectors import WEIGHT_UNITS, VectorFormat
from veilfed.federation.weights import Weights
from veilfed.workloads.training.state import AVERAGE, BOUND, State, is_finite
from veilfed.workloads.training.work import Average


@dataclass(frozen=True)
class Advance:
    state: State
    overflowed: int  # how many sites had values beyond the bound, and carry them over


def advance(
    job: Job,
    state: State,
    attempt: Attempt,
    notes: Mapping[str, bytes],
    spends: Mapping[str, Entry],
    summed: np.ndarray,
) -> Advance:
    """`spends` has each survivor's signed ledger entry for this attempt."""
    weights, vectors = Weights(job, attempt, notes), VectorFormat(job, attempt)
    grid = vectors.grid(state)
    total = vectors.decode(summed, grid)
    units = _signed_units(attempt, weights, spends)
    if total.weight != sum(units):
        raise Aborted("The unmasked weight total is not the one that the signed signals give.")

    plan, state = job.plan, dict(state)
    mean = (total.values / weights.divisor(total.weight)).astype(np.float32)
    size = sum(job.sizes[site] for site in spends)
    average = Average(
        job.compressor.unpack(mean, state),
        tuple(scalar * WEIGHT_UNITS / total.weight for scalar in total.scalars),
        attempt.round,
        plan.training.learning_rate_at(attempt.round, plan.rounds),
        len(spends),
        size,
        size / sum(job.sizes.values()),
    )
    with np.errstate(all="ignore"):
        job.strategy.apply(state, average)
    if not is_finite(state):
        raise VeilfedError(f"Training diverged in round {attempt.round}. Lower the learning rate.")
    job.compressor.advance(mean, state, attempt.round)
    if AVERAGE in state:
        gain = max(1 - plan.training.averaging, 1 / attempt.round)
        state[AVERAGE] = state[AVERAGE] + gain * (state["model"] - state[AVERAGE])
    if job.compressor.bound is None and not plan.shares_noise:
        # The next cohort may hold a heavier site than any that survived in this one.
        rescaled = total.values * (WEIGHT_UNITS / max(units))
        state[BOUND] = np.array([next_bound(grid, rescaled, len(units), total.overflowed)])
    return Advance(state, total.overflowed)


def _signed_units(attempt: Attempt, weights: Weights, spends: Mapping[str, Entry]) -> list[int]:
    units = []
    for site, entry in spends.items():
        if (entry.get("kind"), entry.get("binding")) != ("spend", attempt.binding.hex()):
            raise Aborted(f"{site} sent a vector with no spend for it on its ledger.")
        try:
            units.append(weights.units(site, weights.quality(site, entry.get("signals"))))
        except FeddaawError as error:
            raise Aborted(f"The signals of {site} are malformed: {error}.") from None
    return units
