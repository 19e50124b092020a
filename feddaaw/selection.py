"""Who joins a round."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feddaaw.errors import FeddaawError
from feddaaw.standing import Standing
from feddaaw.weights import LEAST_QUALITY, Scale, Yardstick, assess, unserved

LEAST_ODDS = LEAST_QUALITY
MOST_ODDS = 2.0
FAVOURED = 0.5
# A site out of favour still joins at this share of the usual pace.
SECOND_CHANCE = 0.25
ROUNDING = 1e-9


def odds(standings: Sequence[Standing], scale: Scale, progress: float) -> np.ndarray:
    """From 0.1 to 2, and 1 for an ordinary site. `progress` is the share of the run done."""
    usual = Yardstick.of(standings, scale)
    return np.array([_odds(own, usual, progress) for own in standings])


def _odds(own: Standing, usual: Yardstick, progress: float) -> float:
    # Disagreement lowers only the weight. Lowering the odds too would starve a site that is merely
    # different of the rounds in which it could show that.
    factors = assess(own, usual)
    # A site with fewer turns seldom reaches its next score, so one score is not enough for that.
    sound = max(LEAST_ODDS, min(factors.upright, factors.learnable)) if own.releases > 1 else 1.0
    return sound * (1 + (MOST_ODDS - 1) * unserved(own, usual, progress))


class Seats(NamedTuple):
    """A cohort cannot do with fewer than `needed`, and shrinks by choice only to `least`."""

    needed: int
    least: int
    most: int


def rotate(
    odds: np.ndarray, left: np.ndarray, rounds_left: int, seats: Seats, uniforms: np.ndarray
) -> np.ndarray:
    """The sorted indices of a cohort, such that each favoured site's `left` releases last the run.

    Of those sites, the ones with the most left go first, and the odds decide among equals. The
    others take the seats that are over: now and then, or to keep the cohort's size.
    """
    favoured, pace = odds >= FAVOURED, np.minimum(1, left / rounds_left)
    arrivals = _arrivals(odds, uniforms)
    order = np.lexsort((arrivals, -np.minimum(left, rounds_left) * favoured, ~favoured))
    first, others = np.split(order, [favoured.sum()])
    count = min(seats.most, math.ceil(pace[first].sum() - ROUNDING))
    usual_pace = seats.most / len(odds)
    lucky = np.count_nonzero(
        uniforms[others] < usual_pace * np.maximum(odds[others], SECOND_CHANCE)
    )
    filling = min(len(others), seats.most - count, max(int(lucky), seats.least - count))
    return np.sort(np.concatenate([first[: max(count, seats.needed - filling)], others[:filling]]))


def draw(probabilities: np.ndarray, count: int, uniforms: np.ndarray) -> np.ndarray:
    """`count` sorted indices, drawn one after another without replacement.

    The first arrivals of exponential clocks have that law (Efraimidis and Spirakis, 2006).
    """
    if not 0 <= count <= len(probabilities) == len(uniforms):
        raise FeddaawError(
            f"cannot draw {count} of {len(probabilities)} sites with {len(uniforms)} uniforms"
        )
    return np.sort(np.argsort(_arrivals(probabilities, uniforms), kind="stable")[:count])


def _arrivals(odds: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    return -np.log1p(-np.asarray(uniforms)) / odds
