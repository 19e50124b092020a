"""One Newton step of a regression as a query: what it asks, and what its sum says.

A record's linear predictor is `level + slopes @ (x - centre)`. Sums are in whitened coordinates:
1, and then `whitening @ (x - centre)`. In a survival model the first few of x are waves in time,
which shape the baseline hazard and are constant within each interval of follow-up.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache, reduce
from itertools import accumulate, pairwise

import numpy as np

from veilfed.workloads.studies.study import Query, Sum

# What a step can ask. Each part has its own bound and its own share of the budget.
PARTS = ("counts", "spread", "skew", "tail", "score", "information", "variances")
# A spread is measured from squared residuals that are cut off here.
MOST_SQUARE = 4.0
# A tail is what lies between the residuals' bound and this many times that bound.
TAIL_REACH = 2.5
# Of follow-up.
MAX_INTERVALS = 48
# What a row that had to be shortened adds to the third count, as a share of that part's bound.
FLAG = 0.1
# Of a sum without noise, as a share of the largest site's size times the bound.
ROUNDING = 2e-7


@dataclass(frozen=True, eq=False)
class NewtonStep:
    slopes: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray  # lower triangular. It leaves the waves as they are
    edges: np.ndarray = field(default_factory=lambda: np.zeros(1))  # where each interval starts
    hazards: np.ndarray = field(default_factory=lambda: np.zeros(1))  # each one's rough log hazard
    shapes: np.ndarray = field(default_factory=lambda: np.zeros((0, 1)))  # a line for each wave
    # For each term, how the score and the tail move its estimate, scaled to a score's length of 1.
    directions: np.ndarray = field(default_factory=lambda: np.zeros(0))
    # Of each part: its share of the whole budget, and its bound.
    shares: np.ndarray = field(default_factory=lambda: np.zeros(len(PARTS)))
    bounds: np.ndarray = field(default_factory=lambda: np.ones(len(PARTS)))
    level: float = 0.0
    horizon: float = 1.0  # where the last interval ends
    is_final: bool = False  # its sums may enter the result
    long_reach: float = 0.0  # the least reach, if the residuals are skewed or overdispersed
    information: float = 1.0  # a guess of the mean record's
    spread: float = 1.0  # of the residuals, beyond what the family itself says
    reach: float = 1.0  # the residuals' bound in spreads, or 0 in a fit without privacy
    room: float = 1.0  # without privacy: how far the bounds are from a usual record

    @property
    def size(self) -> int:
        return 1 + len(self.slopes)

    @property
    def is_exact(self) -> bool:
        return not self.reach

    @property
    def waves(self) -> int:
        return len(self.shapes)

    def centred_waves(self) -> np.ndarray:
        return self.shapes - self.centre[: self.waves, None]

    def bound(self, part: str) -> float:
        return float(self.bounds[PARTS.index(part)])

    def share(self, part: str) -> float:
        return float(self.shares[PARTS.index(part)])

    def query(self, name: str) -> Query:
        arrays = [np.ravel(getattr(self, each.name)) for each in fields(self)]
        parameters = np.concatenate([[len(array) for array in arrays], *arrays])
        size = sum(place.stop - place.start for place, _ in self.layout().values())
        return Query(size, 1.0, float(self.shares.sum()), name, parameters)

    @classmethod
    def of(cls, query: Query) -> "NewtonStep":
        count = len(fields(cls))
        ends = accumulate(map(int, query.parameters[:count].tolist()), initial=count)
        arrays = [query.parameters[start:end] for start, end in pairwise(ends)]
        slopes, centre, whitening, edges, hazards, shapes, directions, shares, bounds, *numbers = (
            arrays
        )
        if max(len(edges), len(hazards)) > MAX_INTERVALS:
            raise ValueError("a step asks more work of each row than any plan can")
        whitening = whitening.reshape(len(slopes), len(slopes))
        shapes, directions = shapes.reshape(-1, len(edges)), directions.reshape(-1, len(slopes) + 2)
        lists = slopes, centre, whitening, edges, hazards, shapes, directions, shares, bounds
        return cls(*lists, *(number.item() for number in numbers))

    def layout(self) -> dict[str, tuple[slice, float]]:
        """Each part's cells, and the factor that makes all parts together at most 1 long."""
        sizes = {
            "counts": 3,
            "score": self.size,
            "information": self.size * (self.size + 1) // 2,
            "variances": len(self.directions),
        }
        layout, start = {}, 0
        for part, share, bound in zip(PARTS, self.shares, self.bounds, strict=True):
            if share > 0:
                place = slice(start, start := start + sizes.get(part, 1))
                layout[part] = place, math.sqrt(share / self.shares.sum()) / bound
        return layout


@dataclass(frozen=True, eq=False)
class Answer:
    """A step's sums, and the deviation of the noise on each value of a part.

    Off its diagonal, the information matrix has half of the variance that `noise` gives.
    """

    name: str
    step: NewtonStep
    parts: Mapping[str, np.ndarray]
    noise: Mapping[str, float]
    sites: tuple[str, ...]

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, summed: Sum, largest_site: int) -> "Answer":
        step, noise = NewtonStep.of(summed.query), summed.noise or ROUNDING * largest_site
        layout = step.layout().items()
        parts = {part: summed.values[place] / factor for part, (place, factor) in layout}
        noises = {part: noise / factor for part, (_, factor) in layout}
        return cls(summed.query.name, step, parts, noises, summed.sites)

    @property
    def units(self) -> float:
        return float(self.parts["counts"][0])

    @property
    def weight(self) -> float:
        return max(float(self.parts["counts"][1]), self.noise["counts"])

    @property
    def shortened(self) -> int:
        """Only a fit without privacy counts the units that did not fit its bounds."""
        return round(float(self.parts["counts"][2] / self.step.bound("counts")) / FLAG)

    @property
    def information(self) -> np.ndarray:
        lower = np.zeros((self.step.size, self.step.size))
        lower[np.tri(self.step.size, dtype=bool)] = self.parts["information"]
        matrix = (lower + lower.T) / math.sqrt(2)
        np.fill_diagonal(matrix, lower.diagonal())
        return matrix


def total(lines: Iterable[np.ndarray]) -> np.ndarray:
    """A sum that rounds each record alike wherever it lies, which a matrix product need not."""
    return reduce(np.add, lines)
