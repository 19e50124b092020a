"""Statistics as a strategy: the vector is a noised table of counts, and the sum is the result."""

import numpy as np

from veilfed.workloads.training.optimizers import Arrays
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Contribution, Work


class Counting(Strategy):
    """Goes with a learner whose "gradient" is a table, followed by one spare value."""

    def reach(self, steps: int) -> float:
        return 1.0

    def contribute(self, work: Work) -> Contribution:
        return Contribution(work.gradient(work.model))

    def apply(self, state: Arrays, average: Average) -> None:
        totals = average.vector * np.float32(average.size)
        # Each site added noise, so whoever reads the totals must know how many there were.
        totals[-1] = average.sites
        state["model"] = totals
