"""What the federation remembers of a site: a few numbers that follow from its signals.

Every site recomputes its peers' weights from these, so the arithmetic here and in `weights` keeps
to + - * / and square roots, which IEEE 754 rounds the same way on every machine.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feddaaw.checks import check_number, check_whole, checked_centre
from feddaaw.signals import ACCURACY_RANGE, Signal

# The newest release's share in the paper's history; the last five hold 88% of it.
HISTORY_GAIN = 0.35
# How far the true accuracy is taken to move from one score to the next.
DRIFT = 0.1
# The newest cosine's share in the pull, and the most deviations that one cosine counts for.
PULL_GAIN, MOST_PULL = 0.15, 3.0


class Estimate(NamedTuple):
    accuracy: float
    error: float


@dataclass(frozen=True)
class Standing:
    """`Standing()` is a site of which nothing is known.

    The models that the site trained and those it received each have a count of releases, a smoothed
    accuracy and the noise left in it. `latest`, `mean`, `history` and `doubt` cover both kinds.
    `pull` is the smoothed cosine of the default rule, in deviations: above 0, the site's updates
    go the way that the first layer has moved so far. `cosine` is the paper's.
    """

    trained_releases: int = 0
    trained_accuracy: float = 0.0
    trained_deviation: float = 0.0
    received_releases: int = 0
    received_accuracy: float = 0.0
    received_deviation: float = 0.0
    received_round: int = 0
    latest: float = 0.0
    mean: float = 0.0
    history: float = 0.0
    doubt: float = 0.0
    cosines: int = 0
    cosine: float = 1.0
    pulls: int = 0
    pull: float = 0.0
    centres: int = 0
    centre: tuple[float, ...] = ()
    centre_round: int = 0
    plain: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "centre", checked_centre("a standing's centre", self.centre))
        counts = "trained_releases", "received_releases", "cosines", "pulls", "centres"
        for name in (*counts, "received_round", "centre_round"):
            check_whole(f"a standing's {name}", getattr(self, name))
        for name in ("trained_accuracy", "received_accuracy", "latest", "mean", "history"):
            check_number(f"a standing's {name}", getattr(self, name), *ACCURACY_RANGE)
        for name in ("trained_deviation", "received_deviation", "doubt", "plain"):
            check_number(f"a standing's {name}", getattr(self, name), 0, 1)
        check_number("a standing's cosine", self.cosine, -1, 1)
        check_number("a standing's pull", self.pull, -MOST_PULL, MOST_PULL)

    @property
    def releases(self) -> int:
        return self.trained_releases + self.received_releases

    @property
    def trained(self) -> Estimate | None:
        if not self.trained_releases:
            return None
        return Estimate(self.trained_accuracy, _together(self.trained_deviation, self.doubt))

    @property
    def received(self) -> Estimate | None:
        if not self.received_releases:
            return None
        return Estimate(self.received_accuracy, _together(self.received_deviation, self.doubt))


def update(standing: Standing, signal: Signal) -> Standing:
    """The standing once `signal` is known."""
    if signal.cosine is not None and signal.cosine_deviation is None:
        standing = replace(standing, cosines=standing.cosines + 1, cosine=signal.cosine)
    elif signal.cosine is not None and signal.cosine_deviation is not None:
        pull = min(MOST_PULL, max(-MOST_PULL, signal.cosine / signal.cosine_deviation))
        pull = _towards(standing.pull, pull, _gain(standing.pulls, PULL_GAIN))
        standing = replace(standing, pulls=standing.pulls + 1, pull=pull)
    if signal.centre:
        standing = replace(
            standing,
            centres=standing.centres + 1,
            centre=signal.centre,
            centre_round=signal.round,
            plain=signal.plain,
        )
    if signal.accuracy is None:
        return standing
    kind = "trained" if signal.trained else "received"
    names = f"{kind}_releases", f"{kind}_accuracy", f"{kind}_deviation"
    releases, accuracy, deviation = (getattr(standing, name) for name in names)
    # A Kalman filter: a precise score replaces the earlier ones, and noisy scores are averaged.
    unknown = deviation * deviation + DRIFT * DRIFT
    gain = unknown / (unknown + signal.deviation * signal.deviation) if releases else 1.0
    smoothed: tuple[Any, ...] = (
        releases + 1,
        _towards(accuracy, signal.accuracy, gain),
        min(1.0, _together((1 - gain) * deviation, gain * signal.deviation)),
    )
    share = _gain(standing.releases, 0)
    return replace(
        standing,
        **dict(zip(names, smoothed, strict=True)),
        received_round=standing.received_round if signal.trained else signal.round,
        latest=signal.accuracy,
        mean=_towards(standing.mean, signal.accuracy, share),
        history=_towards(standing.history, signal.accuracy, max(HISTORY_GAIN, share)),
        doubt=_towards(standing.doubt, signal.doubt, share),
    )


def _gain(count: int, least: float) -> float:
    """A plain mean at first, so that the starting value counts for nothing."""
    return max(least, 1 / (count + 1))


def _towards(old: float, new: float, share: float) -> float:
    # Rounding must not take the result past either end, where a range check would refuse it.
    return min(max(old, new), max(min(old, new), old + share * (new - old)))


def _together(a: float, b: float) -> float:
    """The size of two independent errors."""
    return math.sqrt(a * a + b * b)
