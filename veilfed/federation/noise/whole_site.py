"""A site is the unit of privacy: it trains without noise, and its update is clipped and noised."""

import numpy as np

from dp.gate import Spend
from veilfed.federation.attempt import Attempt
from veilfed.federation.noise.local import LocalNoise
from veilfed.federation.noise.shared import SharedNoise
from veilfed.workloads.base import Contribution, Signals, SiteWork, Turn


class WholeSiteLocalNoise(LocalNoise):
    name = "local, whole site"

    def contribution(
        self, work: SiteWork, spend: Spend, turn: Turn
    ) -> tuple[Contribution, Signals]:
        return Contribution(work.whole_update(spend, turn).astype(np.float32)), {}


class WholeSiteSharedNoise(SharedNoise):
    name = "shared, whole site"

    def values(self, work: SiteWork, spend: Spend, turn: Turn, quality: float) -> np.ndarray:
        return work.whole_update(spend, turn)

    def divisor(self, attempt: Attempt) -> float:
        return 1.0

    def largest_sum(self) -> float:
        return self.terms.quorum.cohort * self.terms.plan.privacy.clip
