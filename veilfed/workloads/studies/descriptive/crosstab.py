"""A table of two categories, and a test of their independence that allows for the noise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.descriptive import CrosstabPlan
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.built_in import declined
from veilfed.workloads.studies.descriptive import clustering
from veilfed.workloads.studies.descriptive.counting import TOO_FEW, CountingStudy, figures
from veilfed.workloads.studies.intervals import (
    LEAST_COUNT,
    chi_square_tail,
    proportion,
    stands_clear,
)
from veilfed.workloads.studies.study import OnFailure, Query, Sum

MAX_CATEGORIES = 50
# Under this many expected in a cell, beside its noise's variance, the test is known to be rough.
LEAST_EXPECTED = 5


class Crosstab(CountingStudy):
    def __init__(self, plan: Plan, sizes: Mapping[str, int], site: int = 0) -> None:
        super().__init__(plan, sizes, site)
        assert isinstance(plan.study, CrosstabPlan)
        self._asked = asked = plan.study
        if asked.row == asked.column:
            raise VeilfedError(f"study.row and study.column are both {asked.row!r}. Change one.")
        self._rows = self.groups(asked.row, "study.row", MAX_CATEGORIES)
        self._columns = self.groups(asked.column, "study.column", MAX_CATEGORIES)
        self._shape = len(self._rows.values), len(self._columns.values)

    def selects(self, records: Records) -> np.ndarray:
        missing = self._rows.is_missing(records) | self._columns.is_missing(records)
        return super().selects(records) & ~missing

    def query(self, name: str, parameters: np.ndarray, share: float) -> Query:
        if name == clustering.QUERY:
            return clustering.clustering_query(2, parameters.reshape(self._shape))
        return Query(self._shape[0] * self._shape[1], 1.0, share, "counts")

    def ask(self, sums: Sequence[Sum]) -> Query | None:
        if not sums:
            return self.query("counts", np.zeros(0), self.share_for_counts(sums))
        if len(sums) == 1 and self.per_person:
            return self.query(clustering.QUERY, sums[0].values.clip(LEAST_COUNT), clustering.SHARE)
        return None

    def width(self, query: Query) -> int:
        return query.parameters.size or 1

    def contributions(self, query: Query, records: Records, on_failure: OnFailure) -> RowVectors:
        rows, columns = self._rows.read(records), self._columns.read(records)
        if query.name != clustering.QUERY:
            cells = rows * self._shape[1] + columns
            return RowVectors(np.ones((len(records), 1)), cells[:, None])
        counts = query.parameters.reshape(self._shape)
        in_row, in_column = np.eye(self._shape[0])[rows], np.eye(self._shape[1])[columns]
        percents = in_column - (counts / counts.sum(axis=1, keepdims=True))[rows]
        by_row, by_column = (counts.sum(axis=axis) / counts.sum() for axis in (1, 0))
        linked = (in_row - by_row)[:, :, None] * (in_column - by_column)[:, None, :]
        return clustering.clustering_rows(
            [
                clustering.squares_within(percents, rows, records),
                clustering.squares_within(linked, 0, records),
            ]
        )

    def report(self, counts: Sum, sums: Sequence[Sum]) -> Mapping[str, Any]:
        cells, noise = self.whole(counts.values, counts.noise).reshape(self._shape), counts.noise
        if not stands_clear(cells.sum(), noise * cells.size**0.5):
            return declined(TOO_FEW)
        effects = clustering.design_effects(sums, 2, self.plan.most_rows)
        noises, table = (noise**2, (self._shape[1] - 1) * noise**2), []
        for row, line in zip(self._rows.values, cells, strict=True):
            for column, count in zip(self._columns.values, line.tolist(), strict=True):
                share = proportion(count, line.sum() - count, noises, effects[0])
                place = {"row": row, "column": column, "count": max(count, 0.0)}
                table.append(place | figures(share, 100, "percent"))
        test, is_rough = _independence(cells, noise, effects[1])
        notes = ["Percentages are within each row. Records that lack either value are left out."]
        if noise:
            notes.append(f"Each count has noise with a standard deviation of {noise:.3g}.")
        if any(row["percent"] is None for row in table):
            notes.append("A row with too few records has no percentages.")
        if is_rough:
            notes.append("Some cells are expected to hold very few records, so the test is rough.")
        return {"table": table, "test": test, "notes": notes, "declined": None}


def _independence(
    cells: np.ndarray, noise: float, design_effect: float
) -> tuple[dict[str, Any] | None, bool]:
    """Pearson's statistic, with the noise's variance added to that of each contrast."""
    total = cells.sum()
    (rows, row_variances), (columns, column_variances) = (
        _contrasts(cells.sum(axis=axis), keep_empty=noise > 0) for axis in (1, 0)
    )
    expected = total * np.outer(row_variances, column_variances)
    if not expected.size:
        return None, False
    contrasts = rows.T @ cells @ columns
    statistic = float((contrasts**2 / (design_effect * expected + noise**2)).sum())
    p = chi_square_tail(statistic, expected.size)
    test = {"name": "Chi-square test of independence", "statistic": statistic}
    return test | {"degrees": expected.size, "p": p}, expected.min() + noise**2 < LEAST_EXPECTED


def _contrasts(margin: np.ndarray, keep_empty: bool) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal weightings of the categories whose means are 0 and that are uncorrelated, and
    their variances. Being orthonormal, they leave the noise as it is."""
    shares = margin.clip(0) / margin.clip(0).sum()
    used = np.eye(len(margin))[:, (margin > LEAST_COUNT) | keep_empty]
    basis = used @ np.linalg.svd((shares @ used)[None])[2][1:].T
    variances, turn = np.linalg.eigh(basis.T @ (shares[:, None] * basis))
    return basis @ turn, variances.clip(0)
