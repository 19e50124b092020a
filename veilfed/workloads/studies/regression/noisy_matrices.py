"""A symmetric matrix with independent Gaussian noise on its entries.

`noise` is the deviation off the diagonal. On it, the variance is twice as large.
"""

import numpy as np


def without_repulsion(values: np.ndarray, noise: float) -> np.ndarray:
    """Noise pushes eigenvalues apart. From those, in rising order, this estimates what the true
    matrix is along each noised eigenvector.
    """
    gaps = values[:, None] - values
    moved = values - 2 * noise**2 * np.sum(gaps / (gaps**2 + 2 * noise**2), axis=1)
    # Values that would pass each other meet at their mean: the nearest list that still rises.
    sums, places = np.cumsum([0, *moved]), np.arange(len(values))
    means = (sums[1:] - sums[:-1, None]) / np.maximum(places + 1 - places[:, None], 1)
    return np.array([means[: at + 1, at:].min(axis=1).max() for at in places])


def inverses(matrix: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of the best guess of a positive matrix, and the same less its bias."""
    values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(without_repulsion(values, noise), np.sqrt(2) * noise)
    # The inverse of a noised matrix is too large on average, by this much to second order.
    larger = values + noise**2 * (np.sum(1 / values) + 1 / values)
    return vectors / values @ vectors.T, vectors / larger @ vectors.T


def product_variances(left: np.ndarray, right: np.ndarray, noise: float) -> np.ndarray:
    """Of `a @ E @ b`, where E is the noise, for each line a of `left` and b of `right`."""
    lengths = np.sum(left**2, axis=-1) * np.sum(right**2, axis=-1)
    return noise**2 * (lengths + np.sum(left * right, axis=-1) ** 2)
