"""What each site added to a model, from its weights and its released accuracy alone."""

from collections.abc import Sequence

import numpy as np

from feddaaw.standing import Estimate, Standing
from feddaaw.weights import Scale, Yardstick, sure_lead

# At these shares of the usual lead over chance, a site's weight counts against it and for it in
# full. Labels that are half wrong come out between the two, at about nothing.
HARMS, HELPS = 0.0, 0.8
# Only a shortfall beyond this many errors lowers a site's factor.
BENEFIT_OF_DOUBT = 2.0


def contributions(
    standings: Sequence[Standing], weights: Sequence[float], scale: Scale
) -> np.ndarray:
    """Each site's share of all weight, times a factor from -1 to 1 for how well the model fits it.

    `weights` are summed over the run. Where accuracy tells nothing, the factor is 1.
    """
    usual = Yardstick.of(standings, scale)
    factors = [_factor(own.received, scale.chance, usual.received_lead) for own in standings]
    return np.multiply(weights, factors) / (sum(weights) or 1)


def _factor(estimate: Estimate | None, chance: float, lead: float) -> float:
    if estimate is None or not lead:
        return 1.0
    at_best = estimate.accuracy + BENEFIT_OF_DOUBT * estimate.error
    return float(np.interp((at_best - chance) / lead, (HARMS, HELPS), (-1, 1)))


def is_vouched_for(own: Standing, chance: float) -> bool:
    """Whether the model is clearly better than chance at the site."""
    return bool(own.received and sure_lead(own.received, chance) > 0)


def credit(contributions: np.ndarray) -> np.ndarray:
    """Shares that add up to 1, or are all 0. A site that did harm gets none."""
    gains = np.maximum(contributions, 0)
    return gains / (gains.sum() or 1)
