"""The sum of one bounded vector for each unit, whatever a query makes of the rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class RowVectors(NamedTuple):
    """`amounts` has a line for each row: its whole vector, or its values in rising `cells`."""

    amounts: np.ndarray
    cells: np.ndarray | None = None


def row_masses(owners: np.ndarray | None, rows: int) -> np.ndarray:
    """Each unit has a mass of 1, spread evenly over its rows."""
    return np.ones(rows) if owners is None else 1 / np.bincount(owners)[owners]


def bounded_sum(
    chunks: Iterable[RowVectors], masses: np.ndarray, size: int, bound: float
) -> np.ndarray:
    """In units of `bound`, to which each row is clipped. A row that is malformed adds nothing."""
    total, start = np.zeros(size), 0
    for amounts, cells in chunks:
        amounts = np.asarray(amounts, np.float64)
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.einsum("ij,ij->i", amounts, amounts))
        sound = np.isfinite(lengths)
        if cells is not None:
            # Two amounts in one cell would make a longer vector than was measured.
            sound &= (np.diff(cells) > 0).all(axis=1) & (cells[:, 0] >= 0) & (cells[:, -1] < size)
        scales = masses[start : start + len(amounts)][sound] / np.maximum(lengths[sound], bound)
        scaled, start = amounts[sound] * scales[:, None], start + len(amounts)
        if cells is None:
            total += scaled.sum(axis=0)
        else:
            total += np.bincount(cells[sound].ravel(), scaled.ravel(), size)
    return total
