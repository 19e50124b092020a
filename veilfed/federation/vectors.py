"""What one site puts in a sum: its values in fixed point, then its weight and other counts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dp.randomness import NORMAL_BOUND
from secure_agg.errors import PeerError
from secure_agg.fixed_point import (
    MAX_BOUND,
    MIN_BOUND,
    Grid,
    count_width,
    decode_count,
    encode_count,
)
from secure_agg.session import Session
from veilfed.agreement.terms import sampling_rate, site_terms
from veilfed.errors import VeilfedError
from veilfed.federation.job import Attempt, Job
from veilfed.workloads.training.state import BOUND

# A weight is a whole number of these parts of 1, so that the total can be checked exactly.
WEIGHT_UNITS = 1 << 40
SCALAR_UNITS = 1 << 48
SCALAR_BITS = 96
# Grid steps to one standard deviation of a share of noise: as many as this, and never below 8.
FINEST_STEPS, COARSEST_STEPS = 4096, 8
# Room in a shared-noise sum for sites that hold this many times the records they declared.
UNDERSTATEMENT = 4


@dataclass(frozen=True)
class Summed:
    values: np.ndarray
    weight: int
    overflowed: int
    scalars: tuple[float, ...]


class VectorFormat:
    """The part that follows from the cohort. The grid also needs the state, which may be secret."""

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._job, self._attempt = job, attempt
        self._sites, self.ring = len(attempt.cohort), job.compressor.ring
        self._values = job.compressor.size
        self._bits = [WEIGHT_UNITS.bit_length(), 1] + [SCALAR_BITS] * job.strategy.scalars
        self._widths = [count_width(bits, self._sites, self.ring) for bits in self._bits]
        self.size = self._values + sum(self._widths)

    def session(self) -> Session:
        quorum, attempt = self._job.quorum, self._attempt
        return Session(
            attempt.binding,
            attempt.cohort,
            quorum.min_sites,
            quorum.colluders,
            self.size,
            self.ring,
        )

    def grid(self, state: Mapping[str, np.ndarray]) -> Grid:
        if self._job.plan.shares_noise:
            # From the plan alone: a coordinator that could coarsen it would round the noise away.
            levels = Grid(1.0, self._sites).levels
            return Grid(shared_noise_step(self._job) * levels, self._sites)
        bound = float(state[BOUND][0])
        if not MIN_BOUND <= bound <= MAX_BOUND:
            raise PeerError(f"The fixed-point bound {bound} is out of range.")
        return Grid(bound, self._sites, self.ring)

    def blank(self, weight: int, overflowed: bool, scalars: Sequence[float]) -> np.ndarray:
        """A vector with its counts in place, and `values_of` it yet to be filled."""
        if not all(0 <= scalar < 2**SCALAR_BITS / SCALAR_UNITS for scalar in scalars):
            raise VeilfedError("Training has diverged. Lower the learning rate.")
        scaled = [round(scalar * weight / WEIGHT_UNITS * SCALAR_UNITS) for scalar in scalars]
        counts = zip([weight, int(overflowed), *scaled], self._bits, strict=True)
        vector = np.empty(self.size, self.ring)
        vector[self._values :] = np.concatenate(
            [encode_count(count, bits, self._sites, self.ring) for count, bits in counts]
        )
        return vector

    def values_of(self, vector: np.ndarray) -> np.ndarray:
        return vector[: self._values]

    def decode(self, total: np.ndarray, grid: Grid) -> Summed:
        digits = np.split(total[self._values :], np.cumsum(self._widths[:-1]))
        weight, overflowed, *scalars = (decode_count(d, self._sites, self.ring) for d in digits)
        values = grid.decode(self.values_of(total))
        return Summed(values, weight, overflowed, tuple(s / SCALAR_UNITS for s in scalars))


def shared_noise_step(job: Job) -> float:
    """A grid fine enough that rounding shares is post-processing, with room for the whole sum."""
    plan, any_site = job.plan, next(iter(job.sizes))
    noise = site_terms(plan, job.sizes, any_site).train.noise_std
    units = float(job.quorum.cohort)
    if plan.unit != "site":
        largest = sorted(job.sizes.values())[-job.quorum.cohort :]
        expected = UNDERSTATEMENT * sampling_rate(plan, job.sizes, any_site) * sum(largest)
        units = expected + 10 * math.sqrt(expected) + 30
    needed = units * plan.privacy.clip + job.quorum.cohort * NORMAL_BOUND * noise
    step = max(noise / FINEST_STEPS, needed / (2**31 - 2 * job.quorum.cohort))
    if step > noise / COARSEST_STEPS:
        raise VeilfedError(
            "With this batch size and epsilon, a share of noise is too small beside the sum to be "
            "held in 32 bits. Lower training.batch_size or privacy.epsilon."
        )
    return step
