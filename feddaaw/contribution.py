"""What each site added to a model, from its weights and its released accuracy alone."""

from collections.abc import Sequence

import numpy as np

from feddaaw.standing import Standing
from feddaaw.weights import Scale, Yardstick, share_of_lead

# At these shares of the usual lead over chance, a site's weight counts against it and for it in
# full. Labels that are half wrong come out between the two, at about nothing.
HARMS, HELPS = 0.0, 0.8


def contributions(
    standings: Sequence[Standing], weights: Sequence[float], scale: Scale
) -> np.ndarray:
    """Each site's share of all weight, times a factor from -1 to 1 for how well the model fits it.

    `weights` are summed over the run. Where accuracy tells nothing, the factor is 1.
    """
    usual = Yardstick.of(standings, scale)
    fits = [share_of_lead(own.received, scale.chance, usual.received_lead) for own in standings]
    factors = [1.0 if fit is None else np.interp(fit, (HARMS, HELPS), (-1, 1)) for fit in fits]
    return np.multiply(weights, factors) / (sum(weights) or 1)


def credit(contributions: np.ndarray) -> np.ndarray:
    """Shares that add up to 1, or are all 0. A site that did harm gets none."""
    gains = np.maximum(contributions, 0)
    return gains / (gains.sum() or 1)
