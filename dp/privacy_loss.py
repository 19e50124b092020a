"""Privacy-loss distributions of Poisson-sampled Gaussian steps, and their composition.

`dp_accounting` takes a second to load, and composes in Python on a grid whose size has no limit.
So one step's curve is made discrete and composed here, and the tests hold both to that library.
Every approximation errs towards a larger epsilon.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import NormalDist
from typing import Literal, get_args

import numpy as np
from numpy import fft
from numpy.typing import NDArray

from dp.gaussian import gaussian_delta

Floats = NDArray[np.float64]
# A sampling rate and a noise multiplier.
Mechanism = tuple[float, float]
Adjacency = Literal["remove", "add"]

_MAX_GRID_POINTS = 2**18
# The Fourier transform is fastest on lengths with no prime factor above 5.
_FAST_SIZES = sorted(2**a * 3**b * 5**c for a in range(20) for b in range(12) for c in range(9))
_POINTS_PER_DEVIATION = 20
_WIDEST_FIRST_SPACING = 2.0**-7
# The curve is read only at grid indices with this many significant bits: densely near a loss of
# zero, where most of the mass is, and at a few hundred points in all.
_NODE_BITS = 8
# The share of delta set aside for each tail that is cut off.
_TAIL_SHARE = 1e-5
# Raising a spectrum to a power multiplies its rounding error. This much of delta pays for a step.
_ROUNDING_PER_STEP = 2.0**-51
# The orders at which Chernoff bounds are tried.
_ORDERS = np.geomspace(1e-4, 1e6, 64)


def sampled_epsilon(steps: dict[Mechanism, int], delta: float) -> float:
    """An upper bound on the epsilon of these steps together, for adding or removing one unit."""
    # One prepared grid serves every count up to the next power of two, so that a run that asks
    # after each round prepares only a few, and the answer depends on no earlier question.
    limits = tuple((mechanism, 1 << (count - 1).bit_length()) for mechanism, count in steps.items())
    counts = np.array(list(steps.values()), dtype=np.float64)
    worst = 0.0
    for adjacency in get_args(Adjacency):
        composition = _prepare(limits, adjacency, delta)
        bound = composition.renyi_epsilon(counts)
        if bound > worst:
            worst = max(worst, min(bound, composition.epsilon(counts)))
    return worst


def rounding(steps: float) -> float:
    """The part of delta that is set aside for the Fourier transform's error."""
    return _ROUNDING_PER_STEP * (steps + 16)


@dataclass(frozen=True)
class _Step:
    """One step's loss: `masses` at `nodes` times the grid's spacing, the rest at infinity."""

    nodes: NDArray[np.int64]
    masses: Floats
    infinite: float


class _Composition:
    """The loss of up to `limits` steps of each mechanism, in one direction of adjacency."""

    def __init__(
        self, limits: tuple[tuple[Mechanism, int], ...], adjacency: Adjacency, delta: float
    ) -> None:
        self._limits, self._adjacency, self._delta = limits, adjacency, delta
        self._tail = delta * _TAIL_SHARE
        most = np.array([limit for _, limit in limits], dtype=np.float64)
        self._discretise(min(_first_spacing(*mechanism) for mechanism, _ in limits))
        self._finest = self._upward, self._infinite
        while True:
            low, high = self._window(most)
            self._size = _FAST_SIZES[
                bisect_left(_FAST_SIZES, min(high - low + 1, 2 * _MAX_GRID_POINTS))
            ]
            if self._size <= _MAX_GRID_POINTS or self._spacing > 1:
                break
            # Doubling keeps a subset of the nodes, so epsilon cannot fall as steps are added.
            doublings = math.ceil(math.log2((high - low + 1) / _MAX_GRID_POINTS))
            self._discretise(min(self._spacing * 2**doublings, 2))

    def renyi_epsilon(self, counts: Floats) -> float:
        """The looser bound of Canonne, Kamath and Steinke (2020), which needs no grid."""
        cumulants, infinite = self._finest
        log_delta = math.log(self._delta - counts @ infinite)
        bounds = (counts @ cumulants - log_delta - np.log1p(_ORDERS)) / _ORDERS
        return float(np.min(bounds - np.log1p(1 / _ORDERS)))

    def epsilon(self, counts: Floats) -> float:
        """Epsilon by the Fourier transform; infinite where float64 or the grid cannot tell."""
        delta = self._delta - counts @ self._infinite - self._tail - rounding(counts.sum())
        if delta <= 0 or self._size > _MAX_GRID_POINTS:
            return math.inf
        log_sizes, angles = self._spectra
        log_size = counts @ log_sizes
        kept = np.flatnonzero(log_size > -60)  # the others add less than 1e-20 in all
        spectrum = np.zeros(len(log_size), dtype=np.complex128)
        spectrum[kept] = np.exp(log_size[kept] + 1j * (counts @ angles[:, kept]))
        # The convolution is circular. What lies below the window counts as a larger loss than it
        # is; what lies above is the tail that was taken from delta.
        _, high = self._window(counts)
        masses = np.roll(fft.irfft(spectrum, self._size), -(high + 1))[::-1]
        return _solve(masses[: max(high, 0)], high * self._spacing, self._spacing, delta)

    def _discretise(self, spacing: float) -> None:
        self._spacing = spacing
        self._steps = []
        for mechanism, limit in self._limits:
            nodes, beyond = _survival(mechanism, self._adjacency, spacing, self._delta)
            end = np.count_nonzero(beyond > self._tail / limit) + 1
            masses = -np.diff(beyond[:end], prepend=1.0)
            self._steps.append(_Step(nodes[:end], masses, beyond[:end][-1]))
        self._infinite = np.array([step.infinite for step in self._steps])
        self._upward = np.array([_cumulants(step, spacing) for step in self._steps])
        self._downward = np.array([_cumulants(step, -spacing) for step in self._steps])

    def _window(self, counts: Floats) -> tuple[int, int]:
        """Grid indices with at most the tail's mass below the first, and above the second."""
        low, high = (
            math.ceil(np.min((counts @ cumulants - math.log(self._tail)) / _ORDERS) / self._spacing)
            for cumulants in (self._downward, self._upward)
        )
        return -low, high

    @cached_property
    def _spectra(self) -> tuple[Floats, Floats]:
        grids = [np.bincount(s.nodes % self._size, s.masses, self._size) for s in self._steps]
        spectra = fft.rfft(grids)
        return np.log(np.maximum(np.abs(spectra), 1e-300)), np.angle(spectra)


_prepare = lru_cache(maxsize=64)(_Composition)


def _first_spacing(rate: float, noise: float) -> float:
    """A grid that is fine beside one step's standard deviation of loss."""
    deviation = rate * math.sqrt(math.expm1(min(noise**-2, 100)))
    return min(max(deviation / _POINTS_PER_DEVIATION, 1e-9), _WIDEST_FIRST_SPACING)


@lru_cache(maxsize=512)
def _survival(
    mechanism: Mechanism, adjacency: Adjacency, spacing: float, delta: float
) -> tuple[NDArray[np.int64], Floats]:
    """Grid indices, and the chance that one step's loss lies beyond each.

    This is the distribution whose privacy curve joins the true curve's points by chords, which lie
    above it (Doroshenko et al., "Connect the Dots", PETS 2022).
    """
    rate, noise = mechanism
    left_out = math.log1p(-rate) if rate < 1 else -math.inf
    # The losses beyond these have a chance of e^-35 times delta.
    reach = (0.5 / noise - NormalDist().inv_cdf(delta * math.exp(-35) / 2)) / noise
    least, most = np.logaddexp(left_out, math.log(rate) + np.array([-reach, reach])) / spacing
    below, above = (-least, most) if adjacency == "remove" else (most, -least)
    nodes = np.concatenate([-_nodes(below)[:0:-1], _nodes(above)])
    deltas = np.array([step_delta(mechanism, adjacency, x) for x in (nodes * spacing).tolist()])
    beyond = deltas + np.append(-np.diff(deltas) / np.expm1(np.diff(nodes) * spacing), 0)
    # Rounding can leave this slightly out of order; the repair only moves mass to larger losses.
    return nodes, np.clip(np.maximum.accumulate(beyond[::-1])[::-1], 0, 1)


def step_delta(mechanism: Mechanism, adjacency: Adjacency, epsilon: float) -> float:
    """One step's privacy curve, which is the curve without sampling at a shifted epsilon."""
    rate, noise = mechanism
    sign = 1 if adjacency == "remove" else -1
    left_out = math.log1p(-rate) if rate < 1 else -math.inf
    if sign * epsilon <= left_out:  # past the last loss that one step can have
        return -math.expm1(min(epsilon, 0))
    share = -math.expm1(left_out - sign * epsilon)
    unsampled = gaussian_delta(1 / noise, epsilon + sign * math.log(share / rate))
    return (rate if adjacency == "remove" else share) * unsampled


def _nodes(reach: float) -> NDArray[np.int64]:
    """The integers of at most `_NODE_BITS` significant bits, from 0 to the first beyond `reach`."""
    octave = np.arange(2 ** (_NODE_BITS - 1), 2**_NODE_BITS)
    shifts = np.arange(max(int(reach).bit_length() - _NODE_BITS, 0) + 2)
    nodes = np.append(np.arange(octave[0]), octave << shifts[:, None])
    return nodes[: np.searchsorted(nodes, reach) + 2]


def _cumulants(step: _Step, spacing: float) -> Floats:
    """log E[exp(order * loss)] at each order."""
    held = step.masses > 0
    exponents = np.outer(_ORDERS, step.nodes[held] * spacing) + np.log(step.masses[held])
    peaks = exponents.max(axis=1, keepdims=True)
    return peaks[:, 0] + np.log(np.exp(np.maximum(exponents - peaks, -100)).sum(axis=1))


def _solve(masses: Floats, top: float, spacing: float, delta: float) -> float:
    """The least epsilon for `delta`, given the masses of losses that fall from `top` towards 0.

    It is the largest log((P - delta) / Q) over the events "the loss is at least x".
    """
    upper = np.cumsum(masses)
    if len(upper) == 0 or upper[-1] <= delta:
        return 0.0
    first = int(np.argmax(upper > delta))
    # Epsilon lies just under the first such x. Looking only 30 further keeps e^-loss in range.
    end = min(first + math.ceil(30 / spacing), len(masses))
    lower = np.cumsum(masses[:end] * np.exp(np.arange(-first, end - first) * spacing))
    ratio = np.max((upper[first:end] - delta) / np.maximum(lower[first:], 1e-300))
    floor = top - end * spacing if end < len(masses) else 0.0
    return max(top - first * spacing + math.log(ratio), floor, 0.0)
