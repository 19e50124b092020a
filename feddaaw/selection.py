"""Who joins a round."""

from collections.abc import Sequence

import numpy as np

from feddaaw.errors import FeddaawError
from feddaaw.standing import Standing
from feddaaw.weights import LEAST_QUALITY, Yardstick, assess, unserved

LEAST_ODDS = LEAST_QUALITY
MOST_ODDS = 2.0


def probabilities(
    standings: Sequence[Standing], chance: float, progress: float, affordable: Sequence[float]
) -> np.ndarray:
    """Each site's chance of being drawn first.

    `progress` is the share of the run done, and `affordable` each site's releases left for each
    round left. No site's chance is below a twentieth of that of another that can afford as much.
    """
    usual = Yardstick.of(standings, chance)
    odds = np.array([_odds(own, usual, progress) for own in standings])
    # Without this the favoured sites would retire early, and leave the last rounds to the others.
    odds *= np.minimum(1, affordable)
    return odds / odds.sum()


def _odds(own: Standing, usual: Yardstick, progress: float) -> float:
    # Disagreement lowers only the weight. Lowering the odds too would starve a site that is merely
    # different of the rounds in which it could show that.
    learnable = max(LEAST_ODDS, assess(own, usual, progress).learnable)
    return learnable * (1 + (MOST_ODDS - 1) * unserved(own, usual, progress))


def draw(probabilities: np.ndarray, count: int, uniforms: np.ndarray) -> np.ndarray:
    """`count` sorted indices, drawn one after another without replacement.

    The first arrivals of exponential clocks have that law (Efraimidis and Spirakis, 2006).
    """
    if not 0 <= count <= len(probabilities) == len(uniforms):
        raise FeddaawError(
            f"cannot draw {count} of {len(probabilities)} sites with {len(uniforms)} uniforms"
        )
    arrivals = -np.log1p(-np.asarray(uniforms)) / probabilities
    return np.sort(np.argsort(arrivals, kind="stable")[:count])
