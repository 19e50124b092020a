"""Which of a term's nodes are measured, and how many records lie near each."""

from itertools import pairwise

import numpy as np

from veilfed.models.additive import Term

FIRST_PIECES, MOST_KNOTS = 16, 64
# A curve always has knots at the ends of its typical values, which are public.
TYPICAL = (-1.0, 1.0)
LEAST_FILLED = 0.02


def first_knots(term: Term) -> np.ndarray:
    """A flag for each node."""
    knots, curve = _fixed_knots(term), term.curve_nodes
    knots[: curve : max(1, curve // FIRST_PIECES)] = True
    return knots


def refined(term: Term, knots: np.ndarray, counts: np.ndarray, enough: float) -> np.ndarray:
    """More knots between those that have records to spare."""
    kept, knots = np.flatnonzero(knots[: term.curve_nodes]), knots.copy()
    for low, high in pairwise(kept):
        pieces = int(np.clip(2 * (counts[low] + counts[high]) / enough, 1, high - low))
        knots[np.linspace(low, high, pieces + 1).round().astype(int)] = True
    return knots


def thinned(term: Term, knots: np.ndarray, counts: np.ndarray, enough: float) -> np.ndarray:
    """A curve keeps a knot wherever `enough` records have passed."""
    kept, passed = _fixed_knots(term), 0.0
    while np.minimum(counts[: term.curve_nodes], enough).sum() > MOST_KNOTS * enough:
        enough *= 1.2
    for node in np.flatnonzero(knots[: term.curve_nodes]):
        passed = max(passed + counts[node], 0)
        if passed >= enough or kept[node]:
            kept[node], passed = True, 0.0
    return kept


def onto_knots(counts: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Each node's count, shared between the knots on either side."""
    kept = np.flatnonzero(knots)
    places = np.interp(np.arange(len(knots)), kept, np.arange(len(kept)))
    below = np.minimum(places.astype(int), len(kept) - 2)
    upper = counts * (places - below)
    return np.bincount(below, counts - upper, len(kept)) + np.bincount(below + 1, upper, len(kept))


def likely_counts(
    counts: np.ndarray, variances: np.ndarray, total: float
) -> tuple[np.ndarray, np.ndarray]:
    """Positive, with the known total, and the nearer to even the more noise they have.

    With them comes how sure it is that a knot has records at all, from near 0 to 1.
    """
    even = total / len(counts)
    spread = max(np.mean((counts - even) ** 2 - variances), even**2 / 4)
    trust = spread / (spread + variances)
    means, doubts = np.maximum(even + trust * (counts - even), 1), np.sqrt(trust * variances)
    likely = np.hypot(means, doubts / 2)
    return likely * total / likely.sum(), np.maximum(1 - (doubts / means) ** 2, LEAST_FILLED)


def _fixed_knots(term: Term) -> np.ndarray:
    knots = np.ones(term.span.stop - term.span.start, bool)
    if curve := term.curve_nodes:
        knots[1 : curve - 1] = False
        knots[np.interp(TYPICAL, term.axes[0].ends, [0, curve - 1]).round().astype(int)] = True
    return knots
