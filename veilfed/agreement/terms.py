"""What a run releases, worked out once from the plan's text and the declared sizes.

The gate, the coordinator, the audit and the statement all read this one object.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from dp.accountant import Release, calibrate
from dp.mechanism import Mechanism
from dp.terms import Terms
from veilfed.plan.plan import Plan
from veilfed.plan.quorum import quorum_for

# Scores that are not placed are spread, by default, over no more releases than this.
VALIDATION_RELEASES = 50
FAILED_ATTEMPT_SHARE = 0.02
# A rotation's cap is rounded down, and its cohorts shrink, rather than leave this share unspent.
UNSPENT_SHARE = 0.05
# A rotation's cohorts can shrink, or its cap has room, for this many failed attempts a round.
ROTATION_FAILURES = 0.1
# Standard deviations of a site's count of joins that the cap of an independent draw allows for.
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
    weighting: str = "size"
    signals: tuple[str, ...] = ()  # of "accuracy", "centre", "cosine" and "load"
    validation_share: float = 0.0  # of the units, if the accuracy is of those alone
    # From the releases that a site can expect to make: those that score. If none, at intervals.
    scores: Callable[[int], tuple[int, ...]] = lambda joins: ()


class RunTerms:
    """`plan` is an agreement's, with its defaults filled in."""

    def __init__(self, plan: Plan, sizes: Mapping[str, int], demand: Demand) -> None:
        self.plan, self.sizes, self.demand = plan, sizes, demand
        self.private, self.quorum = plan.privacy.enabled, quorum_for(plan, sizes)
        self.asynchronous = plan.aggregation.asynchronous
        some_wait = self.quorum.cohort < len(sizes) and not self.asynchronous
        self.rotates = some_wait and plan.aggregation.draw == "rotation"
        self._joins = plan.rounds * self.quorum.cohort / len(sizes)
        usual_cap = self._rotation_cap if self.rotates else self._drawn_cap
        self.cap = (demand.releases or usual_cap()) if self.private else NO_CAP
        self.noise = "shared" if plan.shares_noise else "local"
        self.noise += ", whole site" * (plan.unit == "site")
        self.protection = plan.aggregation.protection
        self.coordinator_sees_sums = self.protection != "masks+he"
        # With encryption, the run cannot begin without this site.
        holder = plan.aggregation.key_holder or next(iter(sizes))
        self.key_holder = None if self.coordinator_sees_sums else holder
        self.vector = VECTORS[self.protection]
        # All that may leave a site in a round, beside its keys and its ledger.
        self.leaves = (self.vector, *demand.signals)

    def site(self, name: str) -> Terms:
        cap, demand, (validation, every, listed) = self.cap, self.demand, self._scores
        rate, steps = demand.sums(self.sizes[name])
        shares = self.quorum.honest if self.plan.shares_noise else 1
        train = Mechanism("train", rate, 0.0, demand.sensitivity, shares)
        terms = Terms(self.plan.privacy.delta, cap, train, steps, validation, every, listed)
        if not self.private:
            return terms
        scores = (r for r in terms.releases(0, terms.validation_cap) if r.records == "train")
        noise = self._noise(rate, cap * steps, *scores)
        return replace(terms, train=replace(train, noise_multiplier=noise))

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

    @cached_property
    def _scores(self) -> tuple[Mechanism | None, int, tuple[int, ...]]:
        """The mechanism of the accuracy, and when it runs: the interval, or else the releases."""
        privacy, cap, demand = self.plan.privacy, self.cap, self.demand
        if "accuracy" not in demand.signals:
            return None, 1, ()
        rounds = min(cap, self.plan.rounds)
        every = privacy.validate_every or math.ceil(rounds / VALIDATION_RELEASES)
        count = math.ceil(cap / every)
        if demand.validation_share:
            return Mechanism("validation", 1.0, self._noise(1.0, count), 1.0), every, ()
        joins = min(cap, max(1, math.floor(self._joins)))
        listed = () if privacy.validate_every else demand.scores(joins)
        noise = self._noise(1.0, len(listed) or count) / math.sqrt(privacy.score_share or 1)
        return Mechanism("train", 1.0, float(f"{noise:.5g}"), 1.0), 1 if listed else every, listed

    def _noise(self, rate: float, steps: int, *beside: Release) -> float:
        privacy = self.plan.privacy
        return (
            calibrate(privacy.epsilon, privacy.delta, rate, steps, beside) if self.private else 0.0
        )

    def _rotation_cap(self) -> int:
        """Every site's even share of the seats. After a failed attempt, later cohorts shrink."""
        rounds, quorum, sites = self.plan.rounds, self.quorum, len(self.sizes)
        cap, fewer = math.ceil(self._joins), math.floor(self._joins)
        if self._joins < (1 - UNSPENT_SHARE) * cap and fewer * sites >= rounds * quorum.least_drawn:
            cap = fewer
        failures = math.ceil(ROTATION_FAILURES * rounds)
        return max(cap, math.ceil((rounds * quorum.least_drawn + failures * quorum.cohort) / sites))

    def _drawn_cap(self) -> int:
        rounds, chance = self.plan.rounds, self.quorum.cohort / len(self.sizes)
        expected = rounds * chance
        joins = min(rounds, math.ceil(expected + LUCK * math.sqrt(expected * (1 - chance))))
        return joins + math.ceil(FAILED_ATTEMPT_SHARE * joins)
