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

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from dp.errors import DpError

KEY_BYTES = 32
# No normal value is larger: the smallest uniform under the logarithm is 2^-64.
NORMAL_BOUND = math.sqrt(2 * 64 * math.log(2))

# Values made at a time, so that the keystream and the intermediate arrays stay in the cache.
_BLOCK = 16_384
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
        """`n` standard normal values, by Box-Muller in float64."""
        values = np.empty(n + n % 2)
        words = self._words(len(values))
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK]
            _box_muller(words(len(block)), block)
        return values[:n]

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


def _box_muller(words: NDArray[np.uint64], out: NDArray[np.float64]) -> None:
    """Turn each pair of words into a pair of normal values."""
    half = len(words) // 2
    radius, tangent = out[:half], out[half:]
    # 63 bits rather than 53 under the logarithm carry the tail out to NORMAL_BOUND.
    np.multiply((words[:half] >> 1).view(np.int64), 2.0**-63, out=radius)
    radius += 2.0**-64
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    # One tangent t of half the angle gives both cos = (1 - t²) / (1 + t²) and sin = 2t / (1 + t²).
    np.multiply(words[half:].view("<i8"), math.pi * 2.0**-64, out=tangent)
    np.tan(tangent, out=tangent)
    square = tangent * tangent
    radius /= 1 + square
    tangent *= radius
    tangent += tangent
    radius *= np.subtract(1, square, out=square)
