"""What the federation remembers of a site: a few numbers that follow from its signals."""

from dataclasses import dataclass, replace

from feddaaw.checks import LARGEST, check_count, check_number
from feddaaw.signals import ACCURACY_RANGE, Signal

MEMORY = 0.7


@dataclass(frozen=True)
class Standing:
    """`Standing()` is a site of which nothing is known."""

    releases: int = 0
    latest: float = 0.0
    mean: float = 0.0
    accuracy: float = 0.0
    deviation: float = 0.0
    cosines: int = 0
    cosine: float = 1.0

    def __post_init__(self) -> None:
        for name in ("releases", "cosines"):
            check_count(f"a standing's {name}", getattr(self, name))
        for name in ("latest", "mean", "accuracy"):
            check_number(f"a standing's {name}", getattr(self, name), *ACCURACY_RANGE)
        check_number("a standing's deviation", self.deviation, 0, LARGEST)
        check_number("a standing's cosine", self.cosine, -1, 1)


def update(standing: Standing, signal: Signal) -> Standing:
    """The standing once `signal` is known."""
    if signal.accuracy is not None:
        releases = standing.releases + 1
        gain = max(1 - MEMORY, 1 / releases)
        old, new = (1 - gain) * standing.deviation, gain * signal.deviation
        standing = replace(
            standing,
            releases=releases,
            latest=signal.accuracy,
            mean=standing.mean + (signal.accuracy - standing.mean) / releases,
            accuracy=standing.accuracy + gain * (signal.accuracy - standing.accuracy),
            deviation=(old * old + new * new) ** 0.5,
        )
    if signal.cosine is not None:
        standing = replace(standing, cosines=standing.cosines + 1, cosine=signal.cosine)
    return standing
