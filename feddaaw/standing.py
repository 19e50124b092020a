"""What the federation remembers of a site: a few numbers that follow from its signals.

Every site recomputes its peers' weights from these, so the arithmetic here and in `weights` keeps
to + - * / and square roots, which IEEE 754 rounds the same way on every machine.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feddaaw.checks import check_number, check_whole
from feddaaw.signals import ACCURACY_RANGE, Signal

# The newest release's share in a smoothed accuracy; the last five hold 88% of it.
GAIN = 0.35


class Estimate(NamedTuple):
    accuracy: float
    error: float


@dataclass(frozen=True)
class Standing:
    """`Standing()` is a site of which nothing is known.

    The models that the site trained and those it received each have a count of releases, a smoothed
    accuracy and the noise left in it. `latest`, `mean` and `doubt` cover both kinds.
    """

    trained_releases: int = 0
    trained_accuracy: float = 0.0
    trained_deviation: float = 0.0
    received_releases: int = 0
    received_accuracy: float = 0.0
    received_deviation: float = 0.0
    latest: float = 0.0
    mean: float = 0.0
    doubt: float = 0.0
    cosines: int = 0
    cosine: float = 1.0

    def __post_init__(self) -> None:
        for name in ("trained_releases", "received_releases", "cosines"):
            check_whole(f"a standing's {name}", getattr(self, name))
        for name in ("trained_accuracy", "received_accuracy", "latest", "mean"):
            check_number(f"a standing's {name}", getattr(self, name), *ACCURACY_RANGE)
        for name in ("trained_deviation", "received_deviation", "doubt"):
            check_number(f"a standing's {name}", getattr(self, name), 0, 1)
        check_number("a standing's cosine", self.cosine, -1, 1)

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
    if signal.cosine is not None:
        standing = replace(standing, cosines=standing.cosines + 1, cosine=signal.cosine)
    if signal.accuracy is None:
        return standing
    kind = "trained" if signal.trained else "received"
    names = f"{kind}_releases", f"{kind}_accuracy", f"{kind}_deviation"
    releases, accuracy, deviation = (getattr(standing, name) for name in names)
    # A plain mean at first, so that the starting value counts for nothing.
    gain = max(GAIN, 1 / (releases + 1))
    smoothed: tuple[Any, ...] = (
        releases + 1,
        _towards(accuracy, signal.accuracy, gain),
        _together((1 - gain) * deviation, gain * signal.deviation),
    )
    share = 1 / (standing.releases + 1)
    return replace(
        standing,
        **dict(zip(names, smoothed, strict=True)),
        latest=signal.accuracy,
        mean=_towards(standing.mean, signal.accuracy, share),
        doubt=_towards(standing.doubt, signal.doubt, share),
    )


def _towards(old: float, new: float, share: float) -> float:
    # Rounding must not take the result past either end, where a range check would refuse it.
    return min(max(old, new), max(min(old, new), old + share * (new - old)))


def _together(a: float, b: float) -> float:
    """The size of two independent errors."""
    return math.sqrt(a * a + b * b)
