"""Real numbers and counts as integers in a ring, with room for a whole cohort's sum."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from secure_agg.errors import NotFinite, SecureAggError

# Steps stay normal in float64, and a cohort's total stays finite in float32.
MIN_BOUND = 1e-30
MAX_BOUND = 1e30

_BLOCK = 1 << 15
# Rounding error is worth carrying over unless the largest value spans this many steps.
_FINE_STEPS = 1 << 16
# A small ring lives with clamping: only an excess above this share of the squared norm counts.
_TOLERATED_EXCESS = 0.01


def ring_dtype(ring: DTypeLike) -> np.dtype:
    dtype = np.dtype(ring)
    if dtype.kind != "u" or dtype.itemsize > 4:
        raise SecureAggError(f"A ring is uint8, uint16 or uint32, not {dtype}.")
    return dtype.newbyteorder("<")


@dataclass(frozen=True)
class Grid:
    """Evenly spaced values from -bound to bound. A sum of `sites` of them cannot wrap."""

    bound: float
    sites: int
    ring: DTypeLike = np.uint32

    def __post_init__(self) -> None:
        if not MIN_BOUND <= self.bound <= MAX_BOUND:
            raise SecureAggError(
                f"A fixed-point bound must lie from {MIN_BOUND} to {MAX_BOUND}, not {self.bound}."
            )
        if self.sites < 1 or self.levels < 1:
            raise SecureAggError(
                f"A ring of {8 * self.dtype.itemsize} bits cannot hold a sum of {self.sites} "
                "sites. Use a wider ring or a smaller cohort."
            )

    @property
    def dtype(self) -> np.dtype:
        return ring_dtype(self.ring)

    @property
    def levels(self) -> int:
        """The number of steps from zero to the bound."""
        return int(np.iinfo(self._signed).max) // self.sites

    @property
    def step(self) -> float:
        return self.bound / self.levels

    @property
    def _signed(self) -> np.dtype:
        return np.dtype(f"<i{self.dtype.itemsize}")

    def encode(
        self, values: np.ndarray, out: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Round to the grid and clamp to the bound.

        Also returns what was left out, for the caller to add to its next vector. That is None only
        if nothing was clamped and rounding lost less than 1e-5 of the largest value.
        """
        step, levels, peak = self.step, self.levels, _peak(values)
        encoded = np.empty(values.size, self.dtype) if out is None else out
        steps = encoded.view(self._signed)
        lossless = peak == 0 or _FINE_STEPS * step <= peak <= self.bound
        leftover = None if lossless else np.empty_like(values)
        scratch = np.empty(min(values.size, _BLOCK))
        for start in range(0, values.size, _BLOCK):
            part = slice(start, start + _BLOCK)
            block = scratch[: steps[part].size]
            block[:] = values[part]
            if peak > self.bound:
                np.clip(block, -self.bound, self.bound, out=block)
            block *= levels / self.bound
            steps[part] = np.rint(block, out=block)
            if leftover is not None:
                block *= step
                leftover[part] = np.subtract(values[part], block, out=block)
        return encoded, leftover

    def overflows(self, values: np.ndarray) -> bool:
        """Whether these values call for a larger bound. `next_bound` takes the count of such."""
        if _peak(values) <= self.bound:
            return False
        if self.dtype.itemsize == 4:
            return True
        sizes = np.abs(values, dtype=np.float64)
        excess = np.maximum(sizes - self.bound, 0)
        return bool(excess @ excess > _TOLERATED_EXCESS * (sizes @ sizes))

    def encode_wrapping(self, values: np.ndarray) -> np.ndarray:
        """Round and reduce modulo the ring, with no clamp.

        For shares of a common noise, where nothing may depend on one site's value. The total
        decodes correctly as long as it lies within `sites * bound`, whatever the parts were.
        """
        steps = np.rint(np.divide(values, self.step, dtype=np.float64))
        if _peak(steps) >= 2.0**63:
            np.fmod(steps, 2.0**32, out=steps)
        return steps.astype(np.int64).astype(self.dtype)

    def decode(self, total: np.ndarray) -> np.ndarray:
        return total.view(self._signed) * self.step


def next_bound(grid: Grid, total: np.ndarray, survivors: int, overflowed: int) -> float:
    """The bound for the next sum, from this one's decoded total and how many sites overflowed."""
    peak = _peak(total)
    if grid.dtype.itemsize == 4:
        # There are bits to spare, for sites whose values cancel and for sudden growth. A total of
        # zeros says only that the values were below the rounding error.
        bound = 256 * grid.bound if overflowed else 16 * max(peak, grid.step * survivors)
    else:
        # Independent values add up to sqrt(n) times their size. Where that guess is too low, the
        # bound comes down gently until a site objects, unless it is far above the whole total.
        margin = 1 if grid.dtype.itemsize == 1 else 16
        guess = margin * peak / math.sqrt(survivors)
        if overflowed:
            bound = max(guess, grid.bound * (2 if overflowed < survivors else 4))
        else:
            ceiling = 16 * margin * peak or min(grid.bound / 16, 16 * grid.step)
            bound = min(max(guess, 0.7 * grid.bound), ceiling, margin * grid.bound)
    return min(max(bound, MIN_BOUND), MAX_BOUND)


def count_width(bits: int, sites: int, ring: DTypeLike) -> int:
    """How many ring elements carry an integer below 2**bits."""
    return -(-bits // _digit_bits(sites, ring))


def encode_count(value: int, bits: int, sites: int, ring: DTypeLike) -> np.ndarray:
    """An integer below 2**bits, in digits so small that `sites` of them add with no carry."""
    if not 0 <= value < 1 << bits:
        raise SecureAggError(f"The count {value} does not fit in {bits} bits.")
    width = _digit_bits(sites, ring)
    digits = [(value >> shift) % (1 << width) for shift in range(0, bits, width)]
    return np.array(digits, ring_dtype(ring))


def decode_count(digits: np.ndarray, sites: int, ring: DTypeLike) -> int:
    width = _digit_bits(sites, ring)
    return sum(int(digit) << (width * place) for place, digit in enumerate(digits))


def _digit_bits(sites: int, ring: DTypeLike) -> int:
    largest_digit = int(np.iinfo(ring_dtype(ring)).max) // sites
    if largest_digit < 1:
        raise SecureAggError(f"This ring cannot count to {sites} sites. Use a wider ring.")
    return (largest_digit + 1).bit_length() - 1


def _peak(values: np.ndarray) -> float:
    peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not math.isfinite(peak):
        raise NotFinite(
            "The vector holds NaN or infinity, so it cannot enter a sum. "
            "If it is a model update, lower the learning rate."
        )
    return peak
