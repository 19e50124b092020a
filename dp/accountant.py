"""What a list of noised releases costs, and how much noise a budget needs."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Literal, get_args

from dp.errors import BudgetError, DpError
from dp.gaussian import gaussian_epsilon

Records = Literal["train", "validation"]

MIN_EPSILON, MAX_EPSILON = 1e-3, 1e4
MIN_DELTA = 1e-15
MIN_NOISE, MAX_NOISE = 1e-4, 1e6
MIN_RATE = 1e-9
MAX_STEPS = 10**9
# Different pairs of rate and noise on one set of records, if any is sampled.
MAX_MECHANISMS = 8
# With less noise on a sample, e^loss leaves float64's range.
LEAST_SAMPLED_NOISE = 0.04

# Calibration ends between these shares of the budget. The gap below 1 keeps another machine's or
# another accountant's figure within the budget too.
_LEAST_SHARE, _MOST_SHARE = 0.999, 0.9998


@dataclass(frozen=True)
class Release:
    """`steps` Gaussian sums, each over a fresh Poisson sample of one set of a site's records."""

    records: Records
    sampling_rate: float
    noise_multiplier: float
    steps: int

    def __post_init__(self) -> None:
        if self.records not in get_args(Records):
            raise DpError(f"A release is of 'train' or 'validation' records, not {self.records!r}.")
        _check_range("sampling rate", self.sampling_rate, MIN_RATE, 1)
        _check_range("noise multiplier", self.noise_multiplier, MIN_NOISE, MAX_NOISE)
        _check_range("number of steps", self.steps, 0, MAX_STEPS)
        if not isinstance(self.steps, Integral):
            raise DpError(f"The number of steps must be a whole number, not {self.steps}.")


def epsilon(releases: Iterable[Release], delta: float) -> float:
    """An upper bound on the epsilon of all the releases, for adding or removing one unit.

    No unit is among both the training and the validation records, so the larger of the two counts.
    The figure depends only on the total steps of each mechanism: to ask often, pass totals.
    """
    if not MIN_DELTA <= delta < 1:
        raise BudgetError(f"Delta must be at least {MIN_DELTA:g} and below 1, not {delta}.")
    totals: dict[Records, Counter[tuple[float, float]]] = {}
    for release in releases:
        if release.steps:
            mechanism = release.sampling_rate, release.noise_multiplier
            totals.setdefault(release.records, Counter())[mechanism] += int(release.steps)
    return max((_composed(tuple(sorted(t.items())), delta) for t in totals.values()), default=0.0)


def epsilon_range(releases: list[Release], delta: float) -> tuple[float, float]:
    """The least and the most that `epsilon` may give on a machine that rounds otherwise.

    They part only where delta is so small that the allowance for rounding takes much of it.
    """
    from dp.privacy_loss import rounding

    error = rounding(sum(release.steps for release in releases))
    if error >= delta or all(release.sampling_rate == 1 for release in releases):
        error = 0  # no Fourier transform is used
    # The figure is for delta less the allowance, give or take as much again.
    more, less = min(delta + 2 * error, (1 + delta) / 2), max(delta - 2 * error, MIN_DELTA)
    return epsilon(releases, more), epsilon(releases, less)


@lru_cache(maxsize=4096)
def calibrate(
    epsilon: float, delta: float, sampling_rate: float, steps: int, beside: tuple[Release, ...] = ()
) -> float:
    """The noise multiplier at which `steps` steps, with those `beside`, spend just under `epsilon`.

    A budget too large to spend gets the least noise that the accountant handles.
    """
    if not MIN_EPSILON <= epsilon <= MAX_EPSILON:
        raise BudgetError(
            f"Epsilon must lie between {MIN_EPSILON:g} and {MAX_EPSILON:g}, not {epsilon}."
        )
    _check_range("sampling rate", sampling_rate, MIN_RATE, 1)
    _check_range("number of steps", steps, 1, MAX_STEPS)
    return _search(epsilon, delta, sampling_rate, steps, beside)


def _search(
    target: float, delta: float, rate: float, steps: int, beside: tuple[Release, ...]
) -> float:
    """The secant method on log epsilon against log noise, kept inside a shrinking bracket."""
    least = MIN_NOISE if rate == 1 else LEAST_SAMPLED_NOISE
    too_little, enough = 0.0, math.inf
    # The central limit of Bu et al. (2020) gives a first guess.
    mu = math.sqrt(16 + 2 * target) - 4
    guess = math.log1p((mu / rate) ** 2 / steps) ** -0.5
    previous: tuple[float, float] | None = None
    while enough > least and enough > too_little * 1.0003:
        # Five digits read well in a ledger, and hide the last bits in which machines differ.
        noise = float(f"{min(max(guess, least), MAX_NOISE):.5g}")
        share = epsilon([Release("train", rate, noise, steps), *beside], delta) / target
        if _LEAST_SHARE <= share <= _MOST_SHARE:
            return noise
        if share < _LEAST_SHARE:
            enough = noise
        elif noise < MAX_NOISE:
            too_little = noise
        else:
            raise BudgetError(
                f"No noise multiplier up to {MAX_NOISE:g} keeps {steps:,} steps at sampling rate "
                f"{rate:g} within epsilon {target:g} and delta {delta:g}. "
                "Raise epsilon or delta, or take fewer steps."
            )
        miss = math.log(max(share, 1e-9) * 2 / (_LEAST_SHARE + _MOST_SHARE))
        slope = (miss - previous[1]) / math.log(noise / previous[0]) if previous else -1.5
        stalled = previous is not None and abs(miss) > 0.7 * abs(previous[1])
        previous = noise, miss
        guess = noise * math.exp(min(max(miss / max(-slope, 0.2), -2), 2))
        if stalled or not too_little * 1.0001 < guess < enough / 1.0001:
            guess = math.sqrt((too_little or enough / 4) * min(enough, too_little * 4 or enough))
    return enough


@lru_cache(maxsize=8192)
def _composed(totals: tuple[tuple[tuple[float, float], int], ...], delta: float) -> float:
    steps = dict(totals)
    _check_range("total number of steps", sum(steps.values()), 0, MAX_STEPS)
    # Steps on all the records compose to one Gaussian release. Sampling can only lower that.
    mu = math.sqrt(sum(count / noise**2 for (_, noise), count in totals))
    unsampled = gaussian_epsilon(mu, delta)
    rates, noises = zip(*steps, strict=True)
    if min(rates) == 1 or min(noises) < LEAST_SAMPLED_NOISE:
        return unsampled
    if len(totals) > MAX_MECHANISMS:
        raise DpError(
            f"{len(totals)} different pairs of sampling rate and noise were used on one set of "
            f"records; the accountant composes at most {MAX_MECHANISMS}."
        )
    # Commands that only keep accounts start faster without numpy.
    from dp.privacy_loss import sampled_epsilon

    return min(unsampled, sampled_epsilon(steps, delta))


def _check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise DpError(f"The {name} must lie between {least:g} and {most:g}, not {value}.")
