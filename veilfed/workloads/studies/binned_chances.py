"""AUC, average precision and calibration, from noised counts of chances in bins."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from veilfed.data.metrics import fitted_slopes
from veilfed.workloads.studies.intervals import LEAST_COUNT, Interval, estimate, is_clear, ratio

# A slope is withheld if more than this share of the redrawn tables have none.
MOST_UNSETTLED = 0.01
# A bin's mean chance is taken to lie at least this share of its width from 0 and from 1.
_MARGIN = 0.01
# The log-odds in a more crowded bin are spread too widely for one of them to stand for all.
MOST_CROWDING = 0.5
# Within a bin, the AUC of a fair model exceeds a half by about this much, give or take the second.
USUAL_LEAD, LEAD_SPREAD = 0.07, 0.15


@dataclass(frozen=True)
class BinnedChances:
    """Both arrays go by redraw, outcome, truth and bin.

    `offsets` sums how far the chances lie from the middle of their bin, in widths of the bin.
    """

    edges: np.ndarray
    counts: np.ndarray
    offsets: np.ndarray

    def auc(self, ties: bool = False) -> Interval | None:
        """The mean over the outcomes with enough of both truths.

        Unless a bin's records count as tied, the offsets say which truth lies higher in it.
        """
        if not (usable := self._usable()).any():
            return None
        counts, offsets = self.counts[:, usable], self.offsets[:, usable]
        negatives, positives = counts[:, :, 0], counts[:, :, 1]
        wins = positives * (negatives.cumsum(axis=2) - negatives / 2)
        pairs = np.maximum(counts.sum(axis=3), LEAST_COUNT).prod(axis=2)

        def area() -> Interval:
            return estimate((wins.sum(axis=2) / pairs).mean(axis=1), 0, 1)

        if ties:
            return area()
        leads = offsets[:, :, 1] * negatives - offsets[:, :, 0] * positives
        # Where the noise is larger than what the offsets could add, the usual lead stands in.
        tied = positives * negatives
        signal = (LEAD_SPREAD * tied[0].clip(0).sum(axis=1)) ** 2
        noise = leads[1:].sum(axis=2).var(axis=0)
        doubt = (noise / np.maximum(signal + noise, LEAST_COUNT))[:, None]
        leads += doubt * (USUAL_LEAD * tied - leads)
        wins += leads
        even = area()
        # In the outer bins an overconfident model's chances crowd towards 0 or 1. Then the offsets
        # say too little, and the interval takes in that the order there may be much better.
        room = (counts.clip(0).prod(axis=2) / 2 - leads).clip(0)
        wins += _crowding(counts[0], offsets[0]) ** 2 * room
        return even | {"high": max(even["high"], area()["high"])}

    def average_precision(self) -> Interval | None:
        each = [self._average_precision(at) for at in np.flatnonzero(self._usable()).tolist()]
        if not each:
            return None
        usual, best = (estimate(areas, 0, 1) for areas in np.mean(each, axis=0))
        return usual | {"high": max(usual["high"], best["high"])}

    def _average_precision(self, outcome: int) -> np.ndarray:
        """The area under precision against recall, at the edges and the middles of the bins.

        The highest chances are merged until they are clearly some records. The first area takes
        the records of a step as tied, and the second as well ordered.
        """
        counts, offsets = self.counts[:, outcome, :, ::-1], self.offsets[:, outcome, :, ::-1]
        above = counts.cumsum(axis=2)
        # A density that is linear within the bin has this much in its lower half.
        halves = np.abs(counts) / 2
        middles = above - (counts / 2 - (1.5 * offsets).clip(-halves, halves))
        above = np.stack([middles, above], axis=3).reshape(len(counts), 2, -1)
        found, flagged = above[:, 1], above.sum(axis=1)
        # Among a few records, the precision is noise, and would rise with the noise in the recall.
        first = int(np.argmax(is_clear(flagged)))
        found, flagged = found[:, first:], np.maximum(flagged[:, first:], LEAST_COUNT)
        found_before, flagged_before = (
            np.pad(x, ((0, 0), (1, 0)))[:, :-1] for x in (found, flagged)
        )
        precisions = (found + found_before) / (flagged + flagged_before)
        area = ((found - found_before) * precisions).sum(axis=1)
        unseen = found[:, 0] * (1 - precisions[:, 0]).clip(0, 1) / 2
        # In later steps too, the precision starts higher than a tie makes it.
        unseen += (np.diff(found) * -np.diff(found / flagged)).sum(axis=1).clip(0) / 8
        return np.stack([area, area + unseen]) / np.maximum(found[:, -1], LEAST_COUNT)

    def calibration_slope(self) -> Interval | None:
        """Of a logistic regression on the bins that clearly hold records, over all outcomes."""
        counts, predicted = self._pooled()
        used = is_clear(counts.sum(axis=1))
        used &= _crowding(counts[0], self.offsets[0].sum(axis=0)) < MOST_CROWDING
        if used.sum() < 2 or not is_clear(counts[:, :, used].sum(axis=2)).all():
            return None
        sizes, margins = np.maximum(counts.sum(axis=1), LEAST_COUNT), _MARGIN * np.diff(self.edges)
        chances = (predicted / sizes).clip(self.edges[:-1] + margins, self.edges[1:] - margins)
        logits = np.log(chances / (1 - chances))
        slopes = fitted_slopes(logits[:, used], counts[:, 1, used], sizes[:, used])
        settled = np.isfinite(slopes)
        if not settled[0] or settled.mean() < 1 - MOST_UNSETTLED:
            return None
        slopes = slopes[settled]
        draws = np.random.default_rng(0).normal(size=len(slopes) - 1)
        slopes[1:] += draws * self._lost_to_bins(counts[0], logits[0], used)
        return estimate(slopes, -np.inf, np.inf)

    def _lost_to_bins(self, counts: np.ndarray, logits: np.ndarray, used: np.ndarray) -> float:
        """How far the slope of the bins tends to lie from that of their single records."""
        counts, inner = counts.clip(LEAST_COUNT), self.edges[1:-1]
        weights = counts.prod(axis=0) / counts.sum(axis=0) * used
        between = weights @ (logits - np.average(logits, weights=weights)) ** 2
        spreads = np.pad(np.diff(np.log(inner / (1 - inner))) ** 2 / 12, 1, constant_values=1)
        return float(np.sqrt(1 / between - 1 / (between + weights @ spreads)))

    def calibration(self) -> list[dict[str, Any]]:
        """For each bin: the mean predicted chance, and how often the outcome came."""
        counts, predicted = self._pooled()
        sizes = counts.sum(axis=1)
        return [
            {
                "from": start,
                "to": end,
                "count": estimate(sizes[:, at], 0, np.inf),
                "predicted": ratio(predicted[:, at], sizes[:, at], start, end),
                "observed": ratio(counts[:, 1, at], sizes[:, at]),
            }
            for at, (start, end) in enumerate(pairwise(self.edges.tolist()))
        ]

    def _pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """Over the outcomes: the counts by truth and bin, and the sum of each bin's chances."""
        counts = self.counts.sum(axis=1)
        sizes, offsets = counts.sum(axis=1), self.offsets.sum(axis=1).sum(axis=1)
        return counts, self.edges[:-1] * sizes + np.diff(self.edges) * (offsets + sizes / 2)

    def _usable(self) -> np.ndarray:
        return np.asarray(is_clear(self.counts.sum(axis=3)).all(axis=1))


def _crowding(counts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For the two outer bins, from 0 for even chances to 1 if all lie at 0 or at 1. Else 0."""
    places = offsets.sum(axis=-2) / np.maximum(counts.sum(axis=-2), LEAST_COUNT)
    outward = np.zeros(places.shape[-1])
    outward[[0, -1]] = -2, 2
    return (places * outward).clip(0, 1)
