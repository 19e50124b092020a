"""From one term's noised values at its knots to the best guess at its true ones.

The values are a Gaussian process. How large and how rough it is follows from how likely each
choice makes what was seen, so a column that shows nothing but noise gets a flat curve.
"""

from functools import reduce

import numpy as np

from veilfed.data.metrics import sigmoid
from veilfed.models.additive import Axis, Term

# The standard deviations that a term's values may have, and the usual one of all terms together.
SIZES = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.6, 1.0, 1.6, 2.5])
USUAL_SIZE = 2.0
# The log odds beforehand that a term has any effect.
EFFECT_ODDS = 1.0
# How much of a curve's variance goes to a straight line, to bends, to kinks and to spikes.
CURVE_SHAPES = (
    (0.8, 0.6, 0.0, 0.0),
    (0.4, 1.5, 0.2, 0.0),
    (0.3, 0.5, 0.7, 0.1),
    (0.3, 0, 0.6, 0.5),
)
PAIR_SHAPES = CURVE_SHAPES[1:3]


def covariances(term: Term, knots: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Those that the values at the knots may have; none if they are unrelated levels."""
    if not any(axis.curve_nodes for axis in term.axes):
        return []
    if len(term.axes) == 1:
        return _on_axis(term.axes[0], np.flatnonzero(knots), counts[knots], CURVE_SHAPES)
    table = counts.reshape([axis.nodes for axis in term.axes])
    sides = (
        _on_axis(axis, np.arange(axis.nodes), table.sum(axis=1 - at), PAIR_SHAPES)
        for at, axis in enumerate(term.axes)
    )
    return [reduce(np.kron, both) for both in zip(*sides, strict=True)]


def _on_axis(
    axis: Axis, nodes: np.ndarray, counts: np.ndarray, shapes: tuple[tuple[float, ...], ...]
) -> list[np.ndarray]:
    """Levels, and the node of a missing value, are related to no other."""
    found = np.tile(np.eye(len(nodes)), (len(shapes), 1, 1))
    if curve := int((nodes < axis.curve_nodes).sum()):
        offsets = nodes[:curve] - np.average(nodes[:curve], weights=counts[:curve])
        spread = np.sqrt(np.average(offsets**2, weights=counts[:curve]))
        places = offsets / max(spread, axis.curve_nodes / 50)
        apart = np.abs(places[:, None] - places)
        bends = (1 + apart + apart**2 / 3) * np.exp(-apart)
        parts = np.outer(places, places), bends, np.exp(-apart / 2), np.eye(curve)
        found[:, :curve, :curve] = np.tensordot(shapes, parts, 1)
    return list(found)


class Smoother:
    """For one term and logit, from the values `seen` so far and their `precisions`.

    It is linear once made, and leaves the term's mean to the intercept.
    """

    def __init__(
        self, shapes: list[np.ndarray], seen: np.ndarray, precisions: np.ndarray, terms: int
    ) -> None:
        self._roots, self._shares = np.sqrt(precisions), precisions / precisions.sum()
        beforehand = -(np.log(SIZES * np.sqrt(terms) / USUAL_SIZE) ** 2) / 2
        beforehand -= np.logaddexp.reduce(beforehand)
        choices = []
        for lengths, axes in list(map(self._spectrum, shapes)) or [(precisions, None)]:
            ratios = np.outer(SIZES**2, np.maximum(lengths, 0))
            kept = ratios / (1 + ratios)
            # The log odds of each size, against a term that is flat.
            odds = (
                beforehand + (kept @ self._whitened(seen, axes) ** 2 - np.log1p(ratios).sum(1)) / 2
            )
            total = np.logaddexp.reduce(odds)
            choices.append((total, axes, np.exp(odds - total) @ kept))
        _, self._axes, kept = max(choices, key=lambda choice: choice[0])
        # The log of how much likelier the values seen are if the term has an effect.
        self.evidence = np.logaddexp.reduce([each[0] for each in choices]) - np.log(len(choices))
        self._kept = kept * sigmoid(self.evidence + EFFECT_ODDS)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        shrunk = self._kept * self._whitened(values, self._axes)
        return (shrunk if self._axes is None else self._axes @ shrunk) / self._roots

    def _spectrum(self, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        centred = covariance - covariance @ self._shares
        centred -= (centred @ self._shares)[:, None]
        return np.linalg.eigh(centred * np.outer(self._roots, self._roots))

    def _whitened(self, values: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
        scaled = (values - self._shares @ values) * self._roots
        return scaled if axes is None else scaled @ axes
