"""One group's figures for a column, from noised sums, with intervals for sampling and noise."""

import math
from dataclasses import dataclass

import numpy as np

from veilfed.workloads.studies.intervals import (
    ERRORS_TO_AN_END,
    Interval,
    around,
    proportion,
    stands_clear,
)

# A value from -1 to 1 gives its first four Chebyshev polynomials, with these weights. Those fill
# their range, unlike powers. The last two only tell how much sampling moves a deviation.
MOMENT_WEIGHTS = np.array([1.0, 0.8, 0.15, 0.15])
# A bin with this many times its even share may hold a spike, which interpolation would miss.
CROWDED = 2.5
# Nor do values lie evenly in a bin that is this many times as wide as a neighbour.
WIDE = 2.2
# That of a sample of two, at -1 and 1.
MOST_VARIANCE = 2.0


def moment_terms(scaled: np.ndarray) -> np.ndarray:
    """A line for each weight."""
    second = 2 * scaled * scaled - 1
    terms = [scaled, second, scaled * (2 * second - 1), 2 * second * second - 1]
    return MOMENT_WEIGHTS[:, None] * terms


@dataclass(frozen=True)
class Spread:
    """A mean and a variance, each with the variance of its error."""

    mean: float
    mean_error: float
    variance: float
    variance_error: float
    # How much lower and higher the truth may be, for values that were cut off.
    mean_room: tuple[float, float] = (0.0, 0.0)
    variance_room: float = 0.0

    @classmethod
    def of_numbers(
        cls,
        terms: np.ndarray,
        rows: tuple[float, float],
        missing: float,
        noise: float,
        design_effect: float,
    ) -> "Spread | None":
        """`terms` are sums of `moment_terms`, in which a missing value is 0. `rows` is the count
        of all rows with its noise's variance, and `noise` the variance in any other sum."""
        (count, count_noise), present = rows, rows[0] - missing
        if not stands_clear(present, math.sqrt(count_noise + noise)) or present < 1.5:
            return None
        t1, t2, t3, t4 = (terms / MOMENT_WEIGHTS).tolist()
        mean, second = t1 / present, (t2 + count) / 2 / present
        third, fourth = (t3 + 3 * t1) / 4 / present, (t4 + 4 * t2 + 3 * count) / 8 / present
        variance = second - mean**2
        known = max(variance, 0)
        kurtosis = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
        slope = mean**2 - known  # of the variance, with the count of values
        mean_noise = noise + mean**2 * (count_noise + noise)
        variance_noise = noise * (0.25 / MOMENT_WEIGHTS[1] ** 2 + 4 * mean**2 + slope**2)
        variance_noise += count_noise * (0.5 + slope) ** 2
        return cls(
            mean,
            design_effect * known / (present - 1) + mean_noise / present**2,
            variance * present / (present - 1),
            design_effect * max(kurtosis - known**2, 0) / present + variance_noise / present**2,
        )

    @classmethod
    def of_share(
        cls, part: float, rest: float, noises: tuple[float, float], design_effect: float
    ) -> "Spread | None":
        if (found := proportion(part, rest, noises, design_effect)) is None:
            return None
        total, share = part + rest, found["value"]
        variance, from_noise = (
            share * (1 - share),
            noises[0] * (1 - share) ** 2 + noises[1] * share**2,
        )
        error = design_effect * variance / total + from_noise / total**2
        return cls(part / total, error, variance, (1 - 2 * share) ** 2 * error)

    def mean_interval(self) -> Interval:
        found, (lower, higher) = around(self.mean, math.sqrt(self.mean_error)), self.mean_room
        return {"value": self.mean, "low": found["low"] + lower, "high": found["high"] + higher}

    def deviation(self) -> Interval:
        squared = around(self.variance, math.sqrt(self.variance_error), 0, MOST_VARIANCE)
        least_high = min(math.sqrt(self.variance_error), MOST_VARIANCE)
        return {
            "value": math.sqrt(squared["value"]),
            "low": math.sqrt(squared["low"]),
            "high": math.sqrt(max(squared["high"], least_high) + self.variance_room),
        }


def standardised_difference(
    own: Spread | None, first: Spread | None, of_shares: bool = False
) -> Interval | None:
    """The difference of two means over the root of their mean variance."""
    if own is None or first is None:
        return None
    variance = (own.variance + first.variance) / 2
    variance_error = (own.variance_error + first.variance_error) / 4
    if variance <= max(2.5 * math.sqrt(variance_error), 1e-9):
        return None
    difference = own.mean - first.mean
    slope = difference / (2 * variance)  # what the result loses to a rise of the variance
    error = own.mean_error + first.mean_error + slope**2 * variance_error
    if of_shares:  # a share's variance follows from the share
        error = own.mean_error * (1 - slope * (0.5 - own.mean)) ** 2
        error += first.mean_error * (1 + slope * (0.5 - first.mean)) ** 2
    found = around(difference / math.sqrt(variance), math.sqrt(error / variance))
    shrunk = math.sqrt(variance / (variance + (own.variance_room + first.variance_room) / 2))
    low = found["low"] + (own.mean_room[0] - first.mean_room[1]) / math.sqrt(variance)
    high = found["high"] + (own.mean_room[1] - first.mean_room[0]) / math.sqrt(variance)
    return {
        "value": found["value"],
        "low": min(low, shrunk * low),
        "high": max(high, shrunk * high),
    }


def quantile(
    counts: np.ndarray, edges: np.ndarray, share: float, noise: float, design_effect: float
) -> Interval | None:
    """The interval holds each value below which the share could lie (Woodruff, 1952).

    `noise` is the variance in each count.
    """
    total, bins = counts.sum(), len(counts)
    if not stands_clear(total, math.sqrt(noise * bins)):
        return None
    before, widths = np.arange(bins + 1), np.diff(edges)
    excess = np.append(0, np.cumsum(counts)) - share * total
    from_noise = noise * (before * (1 - share) ** 2 + (bins - before) * share**2)
    margin = ERRORS_TO_AN_END * np.sqrt(design_effect * total * share * (1 - share) + from_noise)
    value, low, high = (_crossing(line) for line in (excess, excess + margin, excess - margin))

    def is_rough(place: float) -> bool:
        at = min(int(place), bins - 1)
        if at in (0, bins - 1) or widths[at] > WIDE * widths[at - 1 : at + 2].min():
            return True
        return counts[at] > CROWDED * total / bins + 2 * math.sqrt(noise)

    low, high = (
        math.floor(low) if is_rough(low) else low,
        math.ceil(high) if is_rough(high) else high,
    )
    value, low, high = np.interp([value, low, high], before, edges).tolist()
    return {"value": value, "low": low, "high": high}


def _crossing(line: np.ndarray) -> float:
    """Where a line that rises, but for the noise, reaches 0. Positions count its points."""
    line = np.sort(line)
    after = int(np.searchsorted(line, -1e-9))
    if after in (0, len(line)):
        return min(after, len(line) - 1)
    return min(after - 1 - line[after - 1] / (line[after] - line[after - 1]), after - 1e-6)
