"""Each site adds all of its own noise, so whatever it then makes of its sums is private."""

import numpy as np

from dp.gate import Spend
from secure_agg.errors import NotFinite, PeerError
from secure_agg.fixed_point import MAX_BOUND, MIN_BOUND, Grid, next_bound
from veilfed.errors import VeilfedError
from veilfed.federation.attempt import WEIGHT_UNITS, Attempt, Summed
from veilfed.federation.noise.base import Noise
from veilfed.federation.weights import Weights
from veilfed.workloads.base import Contribution, Signals, SiteWork, State, Turn


class LocalNoise(Noise):
    """Also serves a run without privacy, whose noise is zero."""

    name = "local"

    def grid(self, attempt: Attempt, state: State) -> Grid:
        bound = self.workload.bound(state)
        if not MIN_BOUND <= bound <= MAX_BOUND:
            raise PeerError(f"The fixed-point bound {bound} is out of range.")
        return Grid(bound, len(attempt.cohort), attempt.ring)

    def vector(
        self, work: SiteWork, spend: Spend, turn: Turn, attempt: Attempt, weights: Weights
    ) -> np.ndarray:
        with np.errstate(all="ignore"):
            sent, signals = self.contribution(work, spend, turn)
        _, weight = weights.declare(spend, turn.site, signals)
        return self.encode(work, turn, attempt, sent, weight)

    def encode(
        self, work: SiteWork, turn: Turn, attempt: Attempt, sent: Contribution, weight: int
    ) -> np.ndarray:
        grid = self.grid(attempt, turn.state)
        try:
            with np.errstate(all="ignore"):
                values, carry_over = work.pack(turn, sent.vector, weight / WEIGHT_UNITS)
                vector = attempt.blank(weight, grid.overflows(values), sent.scalars)
                carry_over(grid.encode(values, attempt.values_of(vector))[1])
        except NotFinite:
            raise VeilfedError(
                f"Training diverged in round {turn.round}. Lower the learning rate."
            ) from None
        return vector

    def contribution(
        self, work: SiteWork, spend: Spend, turn: Turn
    ) -> tuple[Contribution, Signals]:
        return work.contribution(spend, turn)

    def next_bound(self, grid: Grid, summed: Summed, weights: list[int]) -> float:
        # The next cohort may hold a heavier site than any that survived in this one.
        rescaled = summed.values * (WEIGHT_UNITS / max(weights))
        return next_bound(grid, rescaled, len(weights), summed.overflowed)
