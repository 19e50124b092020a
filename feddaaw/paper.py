"""The paper's full form: selection by history, quality and resources; weights by accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feddaaw.checks import check_number
from feddaaw.standing import Standing
from feddaaw.weights import LEAST_QUALITY

# The authors' coefficients.
HISTORY, QUALITY, RESOURCES = 0.6, 0.3, 0.1
CURRENT, PAST = 0.9, 0.1


@dataclass(frozen=True)
class Resources:
    """CPU and memory load as shares of the site's machine, and bytes a second on its link."""

    cpu: float
    memory: float
    bandwidth: float

    def __post_init__(self) -> None:
        check_number("CPU load", self.cpu, 0, 1)
        check_number("memory load", self.memory, 0, 1)
        check_number("bandwidth", self.bandwidth, 0)


def weight(own: Standing) -> float:
    """The site's whole weight, in [0.1, 1]. Its size plays no part."""
    if not own.releases:
        return 1.0
    return min(1.0, max(LEAST_QUALITY, CURRENT * own.latest + PAST * own.mean))


def scores(
    standings: Sequence[Standing], sizes: Sequence[int], resources: Sequence[Resources | None]
) -> np.ndarray:
    """Each site's history, quality and resource score: one row a site, each column in [0, 1]."""
    history = _normalised([s.history if s.releases else None for s in standings])
    similarity = _normalised([s.cosine if s.cosines else None for s in standings])
    free = _normalised([2 - r.cpu - r.memory if r else None for r in resources])
    bandwidth = _normalised([r.bandwidth if r else None for r in resources])
    quality = _normalised(list(_normalised(sizes) + similarity))
    return np.column_stack([history, quality, _normalised(list(2 * free + bandwidth))])


def probabilities(
    standings: Sequence[Standing], sizes: Sequence[int], resources: Sequence[Resources | None]
) -> np.ndarray:
    """A softmax of scores in [0, 1], so no site's chance is below 1/e of another's."""
    odds = np.exp(scores(standings, sizes, resources) @ [HISTORY, QUALITY, RESOURCES])
    return odds / odds.sum()


def _normalised(values: Sequence[float | None]) -> np.ndarray:
    """Least to 0, greatest to 1. An unknown counts as the greatest, so new sites get a turn."""
    numbers = np.array(values, dtype=np.float64)
    known = numbers[~np.isnan(numbers)]
    if known.size == 0 or known.min() == known.max():
        return np.ones(len(numbers))
    return np.nan_to_num((numbers - known.min()) / (known.max() - known.min()), nan=1.0)
