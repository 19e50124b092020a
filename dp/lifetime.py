"""How runs add up over a site's lifetime, when each may follow from the results of earlier ones.

A run fits if the plain sum over all runs fits, or if the sum of their Rényi divergences at one
whole order does (Feldman and Zrnic, NeurIPS 2021). The two tests split the delta. Both sums only
grow, so whichever holds at the end has held all along, and accepting on either is valid.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from dp.accountant import MIN_DELTA, Release, calibrate
from dp.errors import BudgetError

MAX_ORDER = 1024
# A plan's default. The plain sum keeps room for one such run, where half the delta would not.
USUAL_DELTA = 1e-5


@dataclass(frozen=True)
class Budget:
    """An amount of privacy loss."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        if not (0 <= self.epsilon < math.inf and 0 <= self.delta < math.inf):
            raise BudgetError(f"Epsilon and delta must be finite and not negative; got {self}.")

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:g}, delta {self.delta:g}"

    def covers(self, other: "Budget") -> bool:
        return self.epsilon >= other.epsilon and self.delta >= other.delta

    def less(self, other: "Budget") -> "Budget":
        return Budget(
            max(_sum([self.epsilon, -other.epsilon]), 0.0),
            max(_sum([self.delta, -other.delta]), 0.0),
        )


def total(costs: Iterable[Budget]) -> Budget:
    costs = list(costs)
    return Budget(_sum(c.epsilon for c in costs), _sum(c.delta for c in costs))


def largest(costs: list[Budget]) -> Budget:
    """The least budget that covers each of these."""
    return Budget(max(c.epsilon for c in costs), max(c.delta for c in costs))


def renyi(releases: Iterable[Release], order: int) -> float:
    """Of one run. No unit is among both its training and its validation records."""
    by_records: dict[str, float] = defaultdict(float)
    for release in releases:
        step = _step_divergence(release.sampling_rate, release.noise_multiplier, order)
        by_records[release.records] += release.steps * step
    return max(by_records.values(), default=0.0)


def renyi_epsilon(divergence: float, order: int, delta: float) -> float:
    """Canonne, Kamath and Steinke (NeurIPS 2020), Proposition 12."""
    return divergence + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


@dataclass(frozen=True)
class Filter:
    """The two tests within `budget`. Each takes the plain sum and the sum of divergences."""

    budget: Budget
    order: int

    @classmethod
    def opening(cls, budget: Budget) -> "Filter":
        """With the order that holds the most Gaussian noise, whose divergence grows as it does."""
        return cls(budget, _best_order(budget.epsilon, max(budget.delta, MIN_DELTA) / 2))

    def fits(self, plain: Budget, divergence: float) -> bool:
        return self._plain_limit.covers(plain) or divergence <= self._renyi_limit

    def spent(self, plain: Budget, divergence: float) -> Budget:
        """By the test that gives the smaller epsilon."""
        if not (delta := self._renyi_delta):
            return plain
        epsilon = max(renyi_epsilon(divergence, self.order, delta), 0.0)
        by_sum = plain.delta <= self._plain_limit.delta and plain.epsilon <= epsilon
        return plain if by_sum else Budget(epsilon, delta)

    def room(self, plain: Budget, divergence: float, epsilon: float) -> int:
        """How many more studies fit at this epsilon and the usual delta."""
        left = self._plain_limit.less(plain)
        by_sum = min(_times(left.epsilon, epsilon), _times(left.delta, USUAL_DELTA))
        study = Release("train", 1.0, calibrate(epsilon, USUAL_DELTA, 1.0, 1), 1)
        by_renyi = max(self._renyi_limit - divergence, 0) / renyi([study], self.order)
        return max(by_sum, math.floor(by_renyi))

    @property
    def _plain_limit(self) -> Budget:
        delta = self.budget.delta
        return Budget(self.budget.epsilon, max(delta / 2, min(delta, USUAL_DELTA)))

    @property
    def _renyi_delta(self) -> float:
        return self.budget.less(self._plain_limit).delta

    @property
    def _renyi_limit(self) -> float:
        if not (delta := self._renyi_delta):
            return -math.inf
        return self.budget.epsilon - renyi_epsilon(0, self.order, delta)


@lru_cache(maxsize=64)
def _best_order(epsilon: float, delta: float) -> int:
    orders = range(2, MAX_ORDER + 1)
    return max(orders, key=lambda order: (epsilon - renyi_epsilon(0, order, delta)) / order)


@lru_cache(maxsize=1024)
def _step_divergence(rate: float, noise: float, order: int) -> float:
    """Of a sampled Gaussian sum, in the worse direction (Mironov, Talwar and Zhang, 2019).

    The binomial sum is taken less 1, which it barely exceeds at a low rate.
    """
    if rate == 1:
        return order / (2 * noise**2)
    terms = []
    for drawn in range(2, order + 1):
        loss = drawn * (drawn - 1) / (2 * noise**2)
        chance = drawn * math.log(rate) + (order - drawn) * math.log1p(-rate)
        excess = loss + math.log(-math.expm1(-loss))
        terms.append(math.log(math.comb(order, drawn)) + chance + excess)
    peak = max(terms)
    excess = peak + math.log(sum(math.exp(term - peak) for term in terms))
    return (max(excess, 0) + math.log1p(math.exp(-abs(excess)))) / (order - 1)


def _sum(values: Iterable[float]) -> float:
    """Add as decimals, so that 0.1 and 0.2 fit a budget of 0.3."""
    return float(sum(Fraction(str(value)) * times for value, times in Counter(values).items()))


def _times(whole: float, part: float) -> int:
    return Fraction(str(whole)) // Fraction(str(part))
