"""Who joins a round."""

from collections.abc import Sequence

import numpy as np

from feddaaw.errors import FeddaawError
from feddaaw.standing import Standing
from feddaaw.weights import quality


def probabilities(standings: Sequence[Standing], chance: float) -> np.ndarray:
    """Each site's chance of being drawn first; none is below a tenth of another's."""
    scores = np.array([quality(own, standings, chance) for own in standings])
    return scores / scores.sum()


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
