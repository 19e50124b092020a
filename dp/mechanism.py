"""The Poisson-sampled Gaussian mechanism: one object samples, adds noise and names its cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dp.accountant import Release
from dp.randomness import Randomness

BoundedSum = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Mechanism:
    """A noise multiplier of 0 stands for a baseline without privacy.

    With `noise_shares` above 1 this party adds that fraction of the variance, and its output is
    private only inside a sum with that many honest shares.
    """

    records: Literal["train", "validation"]
    sampling_rate: float
    noise_multiplier: float
    sensitivity: float
    noise_shares: int = 1

    @property
    def noise_std(self) -> float:
        """The standard deviation that this party adds."""
        return self.noise_multiplier * self.sensitivity / math.sqrt(self.noise_shares)

    def event(self, steps: int) -> dict[str, Any]:
        """So many runs, as the ledger records them: the fields of a `Release`."""
        return {
            "records": self.records,
            "sampling_rate": self.sampling_rate,
            "noise_multiplier": self.noise_multiplier,
            "steps": steps,
        }

    def release(self, steps: int) -> Release:
        return Release(**self.event(steps))

    def release_alone(self, steps: int) -> Release:
        """The cost if every other party's share of the noise is known."""
        own_multiplier = self.noise_multiplier / math.sqrt(self.noise_shares)
        return Release(self.records, self.sampling_rate, own_multiplier, steps)

    def run(
        self,
        units: int,
        bounded_sum: BoundedSum,
        size: int,
        sampling: Randomness,
        noise: Randomness,
        in_place: bool = False,
    ) -> np.ndarray:
        """Draw units, sum them and add noise, in float64.

        `bounded_sum` gets the drawn units' indices. Adding or removing one unit must move its
        result by at most the sensitivity, in L2 norm. An empty draw never reaches it.

        With `in_place`, that result is a new float32 vector, which then stores the noised sum. A
        share of the noise hides nothing by itself, and so is never rounded like that.
        """
        drawn = sampling.poisson_sample(units, self.sampling_rate)
        in_place &= self.noise_shares == 1
        # The type must not tell whether the draw was empty.
        total: np.ndarray = np.zeros(size, np.float32 if in_place else np.float64)
        if len(drawn) and in_place:
            total = bounded_sum(drawn).astype(np.float32, casting="safe", copy=False)
        elif len(drawn):
            total += bounded_sum(drawn)
        if self.noise_multiplier:
            noise.add_normal(total, self.noise_std)
        return total
