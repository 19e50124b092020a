"""How far a person's rows go together, which decides how wide intervals per person must be.

A person adds the mean of their rows. If the rows are alike, that varies as much as one row does,
and if they are unrelated, far less. The ratio is the design effect. A last small query measures it.
"""

from collections.abc import Sequence

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.workloads.studies.study import Query, Sum

QUERY, SHARE = "persons", 0.06


def clustering_query(statistics: int, parameters: Sequence[float] | np.ndarray) -> Query:
    """A row gives two numbers for each statistic, each from 0 to 1."""
    return Query(2 * statistics, (2 * statistics) ** 0.5, SHARE, QUERY, parameters)


def squares_within(residuals: np.ndarray, groups: np.ndarray | int, records: Records) -> np.ndarray:
    """Two numbers a row. Their means over a person are the squared length of that person's
    residual, added over the groups, and what it would be if the person's rows were all alike."""
    residuals = np.nan_to_num(residuals.reshape(len(records), -1))
    residuals = residuals / np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), 1)
    owners = np.arange(len(records)) if records.owners is None else records.owners
    keys = np.unique(owners + len(records) * groups, return_inverse=True)[1]
    sums = np.zeros((len(records), residuals.shape[1]))
    np.add.at(sums, keys, residuals)
    rows_in_group, rows = np.bincount(keys)[keys], np.bincount(owners)[owners]
    together = (sums**2).sum(axis=1)[keys] / (rows_in_group * rows)
    return np.stack([together, (residuals**2).sum(axis=1)], axis=1)


def clustering_rows(squares: Sequence[np.ndarray]) -> RowVectors:
    return RowVectors(np.concatenate(squares, axis=1))


def design_effects(sums: Sequence[Sum], statistics: int, most_rows: int | None) -> np.ndarray:
    """One for each statistic. It is 1 per record, and tends to 1 where the noise hides it."""
    if sums[-1].query.name != QUERY:
        return np.ones(statistics)
    together, apart = (sums[-1].values + 2 * sums[-1].noise).reshape(-1, 2).T
    effects = np.divide(together, apart, out=np.ones(statistics), where=apart > 1e-3)
    return effects.clip(1 / most_rows if most_rows else 1e-4, 1)
