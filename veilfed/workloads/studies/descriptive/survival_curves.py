"""Survival curves and the log-rank test, from noised counts of events and of censored records.

A group's counts are one line: the censored at the first edge, then for each bin its events and the
censored at its upper edge. A record that is censored within a bin is split between the two edges,
so that it is at risk for just the share of the bin's events that it saw.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from veilfed.workloads.studies.intervals import ERRORS_TO_AN_END, LEAST_COUNT, chi_square_tail

# A curve ends where those who are left are within this many of their deviations of none.
LEAST_LEFT = 3
# How far the band's two ends lean inward, between the envelopes that smooth them.
LEAN = 0.3
# Events crowd in one of a bin's parts if its count stands out by so many deviations.
PARTS, CROWDED = 16, 3.3


def shares_seen(events: np.ndarray, noise: float) -> np.ndarray:
    """From a line of noised counts for each bin's parts: the share of its events that is spread
    evenly, then the crowded share that a record has seen if it is censored in each part.

    Events crowd at visits, where they tie with the censored, and in the first days after surgery.
    """
    usual = np.median(events, axis=1, keepdims=True).clip(0)
    stands_out = events - usual > CROWDED * np.sqrt(noise**2 + usual)
    even = events.mean(axis=1, keepdims=True, where=~stands_out).clip(0)
    crowded, even = (events - even) * stands_out, PARTS * even + LEAST_COUNT
    # A crowd that goes on in the next part is no tie, so the censored have seen half of it.
    goes_on = np.pad(stands_out[:, 1:], ((0, 0), (0, 1)))
    seen = crowded.cumsum(axis=1) - crowded * goes_on / 2
    return np.append(even, seen, axis=1) / (even + crowded.sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class LifeTable:
    """For the bins in which enough are left: the events, those at risk, and the censored."""

    events: np.ndarray
    at_risk: np.ndarray
    censored: np.ndarray
    bins: int
    noise: float

    @classmethod
    def from_counts(cls, line: np.ndarray, noise: float) -> "LifeTable":
        events, at_risk = line[1::2], _at_risk(line)
        cells_left = 2 * np.arange(len(events), 0, -1) - 1
        enough = at_risk > LEAST_COUNT
        if noise:
            enough = np.minimum(at_risk, at_risk - events) > LEAST_LEFT * noise * cells_left**0.5
        known = int(np.logical_and.accumulate(enough).sum())
        return cls(events[:known], at_risk[:known], line[2::2][:known], len(events), noise)

    @property
    def left(self) -> np.ndarray:
        return np.maximum(self.at_risk - self.events, 1e-9)

    @property
    def at_risk_at_ends(self) -> np.ndarray:
        """To show beside a time. A noised bin is long, and many leave before its end."""
        if not self.noise:
            return self.at_risk
        return -_rising(self.censored / 2 - self.left, 0.5).clip(max=0)

    @property
    def greenwood(self) -> np.ndarray:
        """The variance that sampling gives the cumulative hazard, up to each bin."""
        return np.cumsum(self.events / (self.at_risk * self.left))

    def influence(self, upto: int) -> np.ndarray:
        """What one more record in each cell of the line adds to the hazard of so many bins."""
        line = np.zeros(2 * self.bins + 1)
        if upto:
            seen = self.greenwood[np.minimum(np.arange(self.bins), upto - 1)]
            line[1::2] = line[2::2] = -seen
            line[1 : 2 * upto : 2] += 1 / self.left[:upto]
        return line

    def curve(self, design_effects: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Survival after each bin, and its band. Without noise that is the usual log-log one."""
        hazard, greenwood = np.cumsum(np.log(self.at_risk / self.left)), self.greenwood
        seen = np.cumsum(greenwood**2 + (1 / self.left - greenwood) ** 2)
        later = 2 * (self.bins - np.arange(1, len(hazard) + 1)) * greenwood**2
        from_noise = self.noise**2 * (seen + later)
        # Sampling's variance grows in step with the hazard. The noise's then acts as an offset.
        slope = design_effects * np.maximum(greenwood / hazard.clip(1e-12), 1 / self.at_risk[0])
        slope = np.where(hazard > 0, slope, design_effects / self.at_risk[0])
        offset = from_noise / slope
        shifted = np.maximum(hazard + offset, offset / 2)
        spread = ERRORS_TO_AN_END * np.sqrt(slope / shifted.clip(1e-12))
        upper = shifted * np.exp(spread.clip(max=50)) - offset
        lower = shifted * np.exp(-spread) - offset
        # Noise may take the whole interval below no hazard at all. Some width stays.
        upper = np.maximum(upper, np.sqrt(from_noise))
        # Smoothing takes noise out, so the band leans inward to stay at its stated confidence.
        hazards = _rising(hazard, 0.5), _rising(upper, 0.5 - LEAN), _rising(lower, 0.5 + LEAN)
        survival, low, high = (np.exp(-each.clip(0)) for each in hazards)
        if self.left[-1] < LEAST_COUNT:  # the last at risk had the event
            survival[-1], low[-1], high[-1] = 0, 0, high[-2] if len(high) > 1 else 1
        return survival, np.minimum(low, survival), np.maximum(high, survival)


def log_rank(lines: np.ndarray, noise: float, design_effect: float) -> dict[str, Any] | None:
    """Of two or more groups, over the bins in which enough of them all are left."""
    pooled = LifeTable.from_counts(lines.sum(axis=0), noise * len(lines) ** 0.5)
    known, groups = len(pooled.events), len(lines)
    events, at_risk = lines[:, 1::2][:, :known], _at_risk(lines)[:, :known]
    hazards, shares = pooled.events / pooled.at_risk, at_risk / pooled.at_risk
    excess = (events - hazards * at_risk).sum(axis=1)

    ties = np.clip(pooled.left / np.maximum(pooled.at_risk - 1, 1e-9), 0, 1)
    weighted = shares * pooled.events * ties
    spread = np.diag(weighted.sum(axis=1)) - weighted @ shares.T
    values, turn = np.linalg.eigh(spread)
    covariance = design_effect * (turn * values.clip(0)) @ turn.T
    if noise:
        # What one more record in group h and bin k adds to the excess of group g, as [g, h, k].
        own = np.eye(groups)[:, :, None] - shares[:, None, :]
        censored = -np.cumsum(own * hazards, axis=2)
        later = np.repeat(censored[:, :, -1:], 2 * (pooled.bins - known), axis=2)
        slopes = np.concatenate([censored, censored + own, later], axis=2).reshape(groups, -1)
        covariance += noise**2 * slopes @ slopes.T

    values, turn = np.linalg.eigh(covariance[1:, 1:])
    informative = values > 1e-6
    if not informative.any():
        return None
    statistic = float(((excess[1:] @ turn)[informative] ** 2 / values[informative]).sum())
    degrees = int(informative.sum())
    p = chi_square_tail(statistic, degrees)
    return {"name": "Log-rank test", "statistic": statistic, "degrees": degrees, "p": p}


def _at_risk(lines: np.ndarray) -> np.ndarray:
    return np.cumsum(lines[..., ::-1], axis=-1)[..., ::-1][..., 1::2]


def _rising(values: np.ndarray, height: float) -> np.ndarray:
    """Noise can make a cumulative hazard fall. This lies between its rising envelopes, at a height
    from 0 for the lower one to 1 for the upper."""
    below, above = np.minimum.accumulate(values[::-1])[::-1], np.maximum.accumulate(values)
    return below + height * (above - below)
