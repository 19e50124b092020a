"""How many sites a round takes, how few it can do with, and how many may collude."""

from collections.abc import Collection
from dataclasses import dataclass

from secure_agg.errors import SecureAggError
from secure_agg.threshold import check_threshold, least_threshold
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan


@dataclass(frozen=True)
class Quorum:
    """n, t and c. A round with fewer sites at hand has a smaller cohort, but the same t and c."""

    cohort: int
    min_sites: int
    colluders: int

    @property
    def honest(self) -> int:
        """The fewest honest inputs in any sum."""
        return self.min_sites - self.colluders

    @property
    def least_drawn(self) -> int:
        """A cohort that shrinks by choice keeps half of its room for dropouts."""
        return self.cohort - (self.cohort - self.min_sites) // 2


def quorum_for(plan: Plan, sites: Collection[str]) -> Quorum:
    asked = plan.aggregation
    cohort = asked.cohort or len(sites)
    if cohort > len(sites):
        raise VeilfedError(
            f"aggregation.cohort is {cohort}, but there are only {len(sites)} sites."
        )
    if (asked.min_sites or 0) > cohort:
        raise VeilfedError(
            f"aggregation.min_sites is {asked.min_sites}, but a round has only {cohort} sites."
        )
    for name in {asked.key_holder, *plan.site_models} - {None, *sites}:
        raise VeilfedError(f"The plan names the site {name!r}, which does not take part.")
    if asked.protection == "none":
        if plan.shares_noise:
            raise VeilfedError(
                'noise = "shared" needs masks, as a site\'s share of the noise does not protect it '
                'alone. Remove protection = "none", or use noise = "local".'
            )
        return Quorum(cohort, asked.min_sites or 1, 0)
    if cohort < 2:
        raise VeilfedError(
            "Too few sites: masks need at least 2 a round, and there is 1. Add sites, or set "
            'protection = "none" under [aggregation] for a baseline.'
        )
    colluders = min(1, cohort - 2) if asked.colluders is None else asked.colluders
    if plan.shares_noise and colluders < 1:
        raise VeilfedError(
            'noise = "shared" needs colluders of 1 or more, and so at least 3 sites a round: every '
            "site sees the model and knows its own share of the noise."
        )
    try:
        min_sites = asked.min_sites or least_threshold(cohort, colluders)
        check_threshold(cohort, min_sites, colluders)
    except SecureAggError as error:
        raise VeilfedError(
            f"Check cohort, min_sites and colluders under [aggregation]. {error}"
        ) from None
    return Quorum(cohort, min_sites, colluders)
