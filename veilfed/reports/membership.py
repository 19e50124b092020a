"""What (epsilon, delta) allows any test of whether one unit was in the data.

These are the bounds of Kairouz, Oh and Viswanath (ICML 2015), Theorem 2.1.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import starmap

import numpy as np

from dp import accountant
from dp.terms import Terms

_LADDER_DELTAS = 12

# Pairs of epsilon and delta that all hold at a site's cap. Together they allow less than one.
Guarantees = list[tuple[float, float]]


def most_found(epsilon: float, delta: float, false_alarms: float) -> float:
    """The largest share of members flagged by a test that flags this share of non-members."""
    growth = math.exp(min(epsilon, 700))
    return min(growth * false_alarms + delta, 1 - (1 - delta - false_alarms) / growth, 1.0)


def site_guarantees(terms: Iterable[Terms]) -> list[Guarantees]:
    return [_guarantees(each) for each in terms]


@lru_cache(maxsize=1024)
def _guarantees(terms: Terms) -> Guarantees:
    releases = terms.releases(terms.cap * terms.steps, terms.validation_cap)
    deltas = [terms.delta, *np.geomspace(1e-3, 0.5, _LADDER_DELTAS).tolist()]
    return [(accountant.epsilon(releases, delta), delta) for delta in deltas]


def at_most(bound: Callable[[float, float], float], sites: list[Guarantees]) -> str:
    """The bound at the site where it is weakest, as a percentage that is rounded up."""
    weakest = max(min(starmap(bound, site)) for site in sites)
    return f"{math.ceil(weakest * 1000) / 10:.1f}%"


def best_accuracy(epsilon: float, delta: float) -> float:
    """How often a guess can be right when in and out are equally likely."""
    odds = math.exp(-epsilon)
    return (1 + delta * odds) / (1 + odds)
