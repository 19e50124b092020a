"""Shamir's secret sharing (CACM 1979), for random 32-byte secrets.

A secret is 16 independent elements of the field of 65521, two bytes each, which is 255.99 bits.
The scheme is perfectly hiding in any field, and in so small a one both dealing and recovery are a
single integer matrix product. Holders are numbered from 0; holder i gets the value at i + 1.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

PRIME = 65521
SECRET_BYTES = 32
_ELEMENT = np.dtype("<u2")

RandomBytes = Callable[[int], bytes]


def random_secret(random_bytes: RandomBytes) -> bytes:
    return _random_elements(SECRET_BYTES // _ELEMENT.itemsize, random_bytes).tobytes()


def split(secrets: bytes, holders: int, threshold: int, random_bytes: RandomBytes) -> list[bytes]:
    """Each holder's share of one or more concatenated secrets, as long as they are."""
    constant = np.frombuffer(secrets, _ELEMENT)
    random = _random_elements((threshold - 1) * constant.size, random_bytes)
    coefficients = np.concatenate([constant, random]).reshape(threshold, -1)
    shares = (_powers(holders, threshold) @ coefficients % PRIME).astype(_ELEMENT)
    return [share.tobytes() for share in shares]


def combine(holders: Sequence[int], shares: Sequence[bytes]) -> bytes:
    """The secrets behind the shares of `threshold` different holders."""
    values = np.frombuffer(b"".join(shares), _ELEMENT).reshape(len(holders), -1)
    return (_weights_at_zero(tuple(holders)) @ values % PRIME).astype(_ELEMENT).tobytes()


def _random_elements(count: int, random_bytes: RandomBytes) -> np.ndarray:
    """Exactly uniform, by rejection."""
    elements = np.empty(0, _ELEMENT)
    while elements.size < count:
        drawn = np.frombuffer(random_bytes(_ELEMENT.itemsize * (count - elements.size)), _ELEMENT)
        elements = np.concatenate([elements, drawn[drawn < PRIME]], dtype=_ELEMENT)
    return elements


@lru_cache(maxsize=8)
def _powers(holders: int, threshold: int) -> np.ndarray:
    rows = [[pow(x, k, PRIME) for k in range(threshold)] for x in range(1, holders + 1)]
    return np.array(rows, np.int64)


@lru_cache(maxsize=8)
def _weights_at_zero(holders: tuple[int, ...]) -> np.ndarray:
    """Lagrange's basis polynomials for these holders, evaluated at 0."""
    points = [holder + 1 for holder in holders]
    weights = []
    for x in points:
        numerator = denominator = 1
        for other in points:
            if other != x:
                numerator = numerator * other % PRIME
                denominator = denominator * (other - x) % PRIME
        weights.append(numerator * pow(denominator, -1, PRIME) % PRIME)
    return np.array(weights, np.int64)
