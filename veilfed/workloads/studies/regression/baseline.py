"""The intervals of a survival model and the rough shape of its baseline hazard, from a life table.

The fit corrects that shape by a level and a few smooth waves. A free level for each interval would
cost as much noise as a column each.
"""

import math
from dataclasses import dataclass

import numpy as np

from dp.queries import RowVectors
from veilfed.workloads.studies.built_in import bins_of
from veilfed.workloads.studies.regression.scales import ColumnScale
from veilfed.workloads.studies.regression.step_budget import StepBudget
from veilfed.workloads.studies.regression.steps import MAX_INTERVALS
from veilfed.workloads.studies.study import Query, Sum

SHARE = 0.022
LEAST_BINS, MOST_WAVES = 4, 5
# A bin has about this many events, and this many times the noise of a whole budget.
BIN_EVENTS, BIN_NOISES = 10, 20
# An interval's events stand this many deviations clear of their noise.
CLEAR = 3.5
# The share of a wave's variance that the waves before it must leave unexplained.
LEAST_NEW = 0.05


def life_table_query(roots: ColumnScale, events: float, budget: StepBudget) -> Query:
    """`roots` is the scale of the times' cube roots. The parameters are where the bins start."""
    bins = int(events / max(BIN_NOISES * budget.noise, BIN_EVENTS))
    bins = min(max(bins, LEAST_BINS), MAX_INTERVALS)
    # Between equal numbers of records and equal lengths, since many may be censored at once.
    shares = np.arange(bins) / bins
    starts = ((roots.quantiles(shares) + shares * roots.quantiles(np.array(0.95))) / 2) ** 3
    starts[0] = 0
    return Query(2 * bins, 1.0, SHARE, "life table", starts)


def life_table_rows(query: Query, times: np.ndarray, events: np.ndarray) -> RowVectors:
    cells = 2 * bins_of(times, query.parameters[1:]) + events
    return RowVectors(np.ones((len(times), 1)), cells[:, None])


@dataclass(frozen=True)
class Baseline:
    edges: np.ndarray  # where each interval starts
    hazards: np.ndarray  # their logarithms, for all records together
    shapes: np.ndarray  # a line for each wave
    horizon: float  # where the last bin ends

    @classmethod
    def of(cls, table: Sum, budget: StepBudget) -> "Baseline":
        starts, noise = table.query.parameters, table.noise
        censored, events = table.values.reshape(-1, 2).T
        leaving = censored + events
        # Late bins are long, and there the noise in the number at risk would pass for time at risk.
        at_risk = leaving[::-1].cumsum()[::-1]
        at_risk *= at_risk > 2 * noise * np.sqrt(2 * np.arange(len(starts), 0, -1))
        widths = np.diff(starts, append=1.4 * starts[-1])
        exposures = widths * (at_risk + np.append(at_risk[1:], 0)) / 2

        firsts = _first_bins(events, noise)
        counts = np.maximum(np.add.reduceat(events, firsts), noise + 0.5)
        exposures = np.maximum(
            np.add.reduceat(exposures, firsts), 1e-3 * exposures.sum() / len(starts)
        )
        # One more wave for each tripling of the events, once they stand well clear of the noise.
        clear = max(counts.sum() / max(100 * budget.noise, 5), 1)
        waves = min(max(int(math.log(clear, 3)), 1), MOST_WAVES, len(firsts) - 1)
        places = (counts.cumsum() - counts / 2) / counts.sum()
        shapes = math.sqrt(2) * np.cos(np.pi * np.outer(np.arange(1, waves + 1), places))
        shapes[:1] = math.sqrt(3) * (1 - 2 * places)  # those at most risk leave at a steady pace
        hazards = np.log(counts / np.maximum(exposures, 1e-100))
        return cls(starts[firsts], hazards, _distinct(shapes, counts), starts[-1] + widths[-1])


def _distinct(shapes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Where a few intervals hold most events, later waves only repeat the first ones."""
    weighted = np.vstack([np.ones(len(counts)), shapes]) * np.sqrt(counts / counts.sum())
    new = np.linalg.qr(weighted.T).R.diagonal()[1:] ** 2
    return shapes[np.minimum.accumulate(new) > LEAST_NEW]


def _first_bins(events: np.ndarray, noise: float) -> list[int]:
    """Of each interval. Bins join until they have enough events, and any rest joins the last."""
    firsts, least = [0], max(0.5 * events.sum() / len(events), BIN_EVENTS / 2)
    for end in range(1, len(events) + 1):
        if events[firsts[-1] : end].sum() > max(least, CLEAR * noise * math.sqrt(end - firsts[-1])):
            firsts.append(end)
    return firsts[:-1] or [0]
