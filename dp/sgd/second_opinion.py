"""Epsilon by Opacus's PRV accountant, which shares no code with ours."""

import math
import warnings
from functools import lru_cache

from dp import accountant
from dp.accountant import Release
from dp.sgd.objective import root_logger_kept

with root_logger_kept():
    from opacus.accountants import PRVAccountant

# Its grid has no limit of its own, and it overflows at a large epsilon.
MAX_STEPS, MAX_EPSILON = 10**6, 200


@lru_cache(maxsize=1024)
def opacus_bounds(releases: tuple[Release, ...], delta: float) -> tuple[float, float] | None:
    """A lower and an upper bound, or None if Opacus has none."""
    least = most = 0.0
    for records in {release.records for release in releases}:
        own = [release for release in releases if release.records == records]
        size = accountant.epsilon(own, delta)
        if sum(release.steps for release in own) > MAX_STEPS or size > MAX_EPSILON:
            return None
        error = 0.01 * max(1.0, size / 3)
        reference = PRVAccountant()
        reference.history = [(r.noise_multiplier, r.sampling_rate, r.steps) for r in own]
        try:
            with warnings.catch_warnings(action="ignore"):
                upper = float(reference.get_epsilon(delta, eps_error=error))
        except (ValueError, RuntimeError):
            return None
        if not math.isfinite(upper):
            return None
        # It adds `error` to an estimate that is within `error`, at a slightly smaller delta.
        least, most = max(least, upper - 2.2 * error), max(most, upper)
    return least, most
