"""Noise, samples and keys from an AES keystream.

Nothing here touches numpy's or torch's generators, so seeding those has no effect on privacy.
"""

from __future__ import annotations

import builtins
import hmac
import itertools
import json
import math
import operator
import os
from collections.abc import Callable
from functools import cache

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from dp.errors import DpError

KEY_BYTES = 32
# No normal value is larger. One in 2e20 would be, and is drawn again.
NORMAL_BOUND = math.sqrt(2 * 64 * math.log(2))
# The ziggurat's layers have equal areas, and end at the top only if the tail starts here.
_LAYERS, _TAIL_START = 1024, 4.038849846109504

# Values made at a time, so that the keystream and the intermediate arrays stay in the cache.
_BLOCK = 32_768
_ZEROS = memoryview(bytes(8 * _BLOCK))


class Randomness:
    """A stream of secret random values. Whoever knows the key knows all of them."""

    def __init__(self, key: builtins.bytes) -> None:
        if len(key) != KEY_BYTES:
            raise DpError(f"A random stream needs a key of {KEY_BYTES} bytes, not {len(key)}.")
        self._key = key
        self._cipher = algorithms.AES256(hmac.digest(key, b"stream", "sha256"))
        # Each draw takes the next nonce. `next` is atomic, so two threads never share one.
        self._nonces = itertools.count()

    @classmethod
    def system(cls) -> Randomness:
        """A stream keyed by the operating system."""
        return cls(os.urandom(KEY_BYTES))

    @classmethod
    def seeded(cls, seed: int) -> Randomness:
        """A repeatable stream, for simulations only: it hides nothing from who knows the seed."""
        return cls(hmac.digest(b"seed", str(operator.index(seed)).encode(), "sha256"))

    def derive(self, *labels: str | int) -> Randomness:
        """An independent stream that follows from this one's key and the labels alone."""
        name = json.dumps(labels, default=operator.index).encode()
        return Randomness(hmac.digest(self._key, b"derive" + name, "sha256"))

    def bytes(self, n: int) -> builtins.bytes:
        """`n` uniform bytes."""
        return self._keystream().update(builtins.bytes(n))

    def uniform(self, n: int) -> NDArray[np.float64]:
        """`n` values from [0, 1), each a multiple of 2^-53."""
        values = np.empty(n)
        words = self._words(n)
        for start in range(0, n, _BLOCK):
            block = values[start : start + _BLOCK]
            np.multiply((words(len(block)) >> 11).view(np.int64), 2.0**-53, out=block)
        return values

    def normal(self, n: int) -> NDArray[np.float64]:
        """`n` standard normal values."""
        values = np.zeros(n)
        self.add_normal(values, 1)
        return values

    def add_normal(self, values: np.ndarray, std: float) -> None:
        """Add noise to a vector in place. Each sum is made in float64, whatever type stores it.

        This is the ziggurat (Marsaglia and Tsang, 2000), which is exact. A word picks a layer of
        the density and a point in it, and nearly all points lie under the next layer too.
        """
        words, (widths, limits, _) = self._words(len(values)), _ziggurat()
        doubtful, scratch = [], np.empty((4, min(len(values), _BLOCK)))
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK]
            drawn = words(len(block)).view("<i8")
            indices, points, ends, sizes = scratch[:, : len(block)]
            layers = np.bitwise_and(drawn, _LAYERS - 1, out=indices.view(np.int64))
            # "wrap" spares numpy a copy and a check of the range.
            widths.take(layers, out=points, mode="wrap")
            limits.take(layers, out=ends, mode="wrap")
            points *= drawn
            (places,) = (np.abs(points, out=sizes) >= ends).nonzero()
            if len(places):
                doubtful.append((places + start, layers[places], points[places]))
                points[places] = 0
            points *= std
            points += block
            np.copyto(block, points, "same_kind")
        if doubtful:
            places, layers, points = map(np.concatenate, zip(*doubtful, strict=True))
            values[places] += std * self._settled(layers, points)

    def _settled(self, layers: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Points at a layer's end stay only if they lie under the density itself."""
        heights = _ziggurat()[2]
        levels = heights[layers] + self.uniform(len(points)) * (
            heights[layers + 1] - heights[layers]
        )
        above = (levels >= np.exp(points * points / -2)) & (layers > 0)
        if len(lowest := (layers == 0).nonzero()[0]):
            points[lowest] = np.copysign(self._from_tail(len(lowest)), points[lowest])
        if again := int(above.sum()):
            points[above] = self.normal(again)
        return points

    def _from_tail(self, n: int) -> np.ndarray:
        first, second = -np.log1p(-self.uniform(2 * n)).reshape(2, n)
        values = _TAIL_START + first / _TAIL_START
        refused = ((values - _TAIL_START) ** 2 >= 2 * second) | (values > NORMAL_BOUND)
        if again := int(refused.sum()):
            values[refused] = self._from_tail(again)
        return values

    def poisson_sample(self, count: int, rate: float) -> NDArray[np.int64]:
        """Sorted indices below `count`, each drawn independently with probability `rate`.

        The gaps between drawn indices are geometric, so the work follows the sample's size.
        """
        if not 0 <= rate <= 1:
            raise DpError(f"A sampling rate lies between 0 and 1, and {rate} does not.")
        if rate == 1:
            return np.arange(count, dtype=np.int64)
        parts = [np.empty(0, dtype=np.int64)]
        last = -1
        while rate > 0 and last < count:
            expected = (count - last) * rate
            uniforms = self.uniform(int(expected + 3 * math.sqrt(expected)) + 1)
            with np.errstate(over="ignore"):
                skipped = np.log1p(-uniforms) / math.log1p(-rate)
            parts.append(last + np.cumsum(np.minimum(skipped, count).astype(np.int64) + 1))
            last = int(parts[-1][-1])
        drawn = np.concatenate(parts)
        return drawn[: np.searchsorted(drawn, count)]

    def _keystream(self) -> CipherContext:
        # GCM's ciphertext of zeros is a CTR keystream, which OpenSSL makes twice as fast as CTR.
        nonce = next(self._nonces).to_bytes(12, "big")
        return Cipher(self._cipher, modes.GCM(nonce)).encryptor()

    def _words(self, total: int) -> Callable[[int], NDArray[np.uint64]]:
        """A reader of up to a block of 64-bit words, whose result lasts until its next call."""
        keystream = self._keystream()
        buffer = np.empty(min(total, _BLOCK) + 2, dtype="<u8")  # update_into wants 15 spare bytes
        target = buffer.data.cast("B")

        def read(n: int) -> NDArray[np.uint64]:
            keystream.update_into(_ZEROS[: 8 * n], target)
            return buffer[:n]

        return read


@cache
def _ziggurat() -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """From the bottom up: each layer's width over 2^63, the next one's width, and its floor."""
    heights = [0.0, math.exp(-(_TAIL_START**2) / 2)]
    area = _TAIL_START * heights[1] + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / 2**0.5)
    # The lowest layer is wider by the area of the tail.
    widths = [area / heights[1], _TAIL_START]
    while len(widths) < _LAYERS:
        heights.append(heights[-1] + area / widths[-1])
        widths.append(math.sqrt(-2 * math.log(heights[-1])))
    return np.array(widths) * 2.0**-63, np.array([*widths[1:], 0]), np.array([*heights, 1])
