"""What a run releases, worked out once from the plan's text and the declared sizes.

The gate, the coordinator, the audit and the statement all read this one object.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from dp.accountant import calibrate
from dp.mechanism import Mechanism
from dp.terms import Terms
from veilfed.plan.plan import Plan
from veilfed.plan.quorum import quorum_for

# By default a site's validation budget is spread over no more releases than this.
VALIDATION_RELEASES = 50
FAILED_ATTEMPT_SHARE = 0.02
# Standard deviations of a site's count of joins that the default cap allows for.
LUCK = 1.5
# Without privacy nothing is spent, so no site ever retires.
NO_CAP = 10**9
# What a round of age takes off a weight. A steeper fall only made models forget the slow sites.
AGEING, LEAST_FRESHNESS = 0.1, 0.5
# As a ledger names the vector under each protection.
VECTORS = {
    "none": "unmasked vector",
    "masks": "masked vector",
    "masks+he": "masked, encrypted vector",
}


@dataclass(frozen=True)
class Demand:
    """What a workload asks of each site."""

    # From a declared size: the chance that a sum takes a given unit, and the sums in a release.
    sums: Callable[[int], tuple[float, int]]
    sensitivity: float
    releases: int | None  # by default, enough for the rounds that a site can expect to join
    validation_share: float = 0.0
    weighting: str = "size"
    signals: tuple[str, ...] = ()  # beside the accuracy: "cosine", "load"


class RunTerms:
    """`plan` is an agreement's, with its defaults filled in."""

    def __init__(self, plan: Plan, sizes: Mapping[str, int], demand: Demand) -> None:
        self.plan, self.sizes, self.demand = plan, sizes, demand
        self.private, self.quorum = plan.privacy.enabled, quorum_for(plan, sizes)
        self.cap = (demand.releases or self._usual_cap()) if self.private else NO_CAP
        self.noise = "shared" if plan.shares_noise else "local"
        self.noise += ", whole site" * (plan.unit == "site")
        self.asynchronous = plan.aggregation.asynchronous
        self.protection = plan.aggregation.protection
        self.coordinator_sees_sums = self.protection != "masks+he"
        self.vector = VECTORS[self.protection]
        # All that may leave a site in a round, beside its keys and its ledger.
        self.leaves = (self.vector, *["accuracy"] * bool(demand.validation_share), *demand.signals)

    def site(self, name: str) -> Terms:
        privacy, cap, demand = self.plan.privacy, self.cap, self.demand
        rate, steps = demand.sums(self.sizes[name])
        shares = self.quorum.honest if self.plan.shares_noise else 1
        train = Mechanism("train", rate, self._noise(rate, cap * steps), demand.sensitivity, shares)
        if not demand.validation_share:
            return Terms(privacy.delta, cap, train, steps)
        rounds = min(cap, self.plan.rounds)
        every = privacy.validate_every or math.ceil(rounds / VALIDATION_RELEASES)
        validation = Mechanism("validation", 1.0, self._noise(1.0, math.ceil(cap / every)), 1.0)
        return Terms(privacy.delta, cap, train, steps, validation, every)

    def freshness(self, age: int) -> float:
        """The factor on the weight of an update that was made so many rounds ago."""
        return max(LEAST_FRESHNESS, 1 - AGEING * min(age, self.plan.aggregation.max_age))

    @cached_property
    def any_site(self) -> Terms:
        """For what all sites have alike: a study's terms, or the noise that they share."""
        return self.site(next(iter(self.sizes)))

    def distinct_sites(self) -> list[Terms]:
        """One for each declared size. This raises for a budget that cannot be met."""
        return [self.site(name) for name in {size: n for n, size in self.sizes.items()}.values()]

    def _noise(self, rate: float, steps: int) -> float:
        privacy = self.plan.privacy
        return calibrate(privacy.epsilon, privacy.delta, rate, steps) if self.private else 0.0

    def _usual_cap(self) -> int:
        rounds, chance = self.plan.rounds, self.quorum.cohort / len(self.sizes)
        expected = rounds * chance
        joins = min(rounds, math.ceil(expected + LUCK * math.sqrt(expected * (1 - chance))))
        return joins + math.ceil(FAILED_ATTEMPT_SHARE * joins)
