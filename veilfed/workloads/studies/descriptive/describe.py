"""A paper's first table, by group: where each number lies, then one query for every figure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.descriptive import MAX_DESCRIBED, DescribePlan
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.built_in import SITES_CHANGED, declined
from veilfed.workloads.studies.columns import Categories, Numbers
from veilfed.workloads.studies.descriptive import clustering
from veilfed.workloads.studies.descriptive.binning import Binning
from veilfed.workloads.studies.descriptive.counting import EVERYONE, TOO_FEW, CountingStudy, figures
from veilfed.workloads.studies.descriptive.described_columns import (
    DescribedCategory,
    DescribedColumn,
    DescribedNumber,
    GroupSums,
)
from veilfed.workloads.studies.descriptive.summaries import MOMENT_WEIGHTS
from veilfed.workloads.studies.intervals import around, stands_clear
from veilfed.workloads.studies.study import OnFailure, Query, Sum
from veilfed.workloads.studies.tally import CellLayout, Entries, NoisedCells

MAX_CATEGORIES = 200


class Describe(CountingStudy):
    def __init__(self, plan: Plan, sizes: Mapping[str, int], site: int = 0) -> None:
        super().__init__(plan, sizes, site)
        assert isinstance(plan.study, DescribePlan)
        self._asked = asked = plan.study
        self._groups = self.groups(asked.by, "study.by")
        names = [name for name in dict.fromkeys(asked.columns or self.columns) if name != asked.by]
        if not 0 < len(names) <= MAX_DESCRIBED:
            raise VeilfedError(
                f"study.columns must list from 1 to {MAX_DESCRIBED} columns other than study.by."
            )
        self._chosen = {name: self.column(name, "study.columns") for name in names}
        for name, column in self._chosen.items():
            if isinstance(column, Categories):
                self.groups(name, "study.columns", MAX_CATEGORIES)  # raises for too many
        numbers = [each for each in self._chosen.values() if isinstance(each, Numbers)]
        bound = math.sqrt(1 + len(names) + len(numbers) * MOMENT_WEIGHTS @ MOMENT_WEIGHTS)
        self._binning = Binning(numbers, asked, len(self._groups.values), bound)
        # Per person: each column's values and its missing ones, within groups and over them all.
        self._statistics = 2 * len(names) * (2 if asked.by else 1)

    def selects(self, records: Records) -> np.ndarray:
        return super().selects(records) & ~self._groups.is_missing(records)

    def query(self, name: str, parameters: np.ndarray, share: float) -> Query:
        if name == clustering.QUERY:
            return clustering.clustering_query(self._statistics, parameters)
        layout = self._layout(name, parameters)
        return Query(layout.size, layout.bound, share, name, parameters)

    def ask(self, sums: Sequence[Sum]) -> Query | None:
        last = sums[-1].query.name if sums else None
        if last == "counts" and self.per_person:
            return self.query(clustering.QUERY, self._centres(sums[-1]), clustering.SHARE)
        if last in ("counts", clustering.QUERY):
            return None
        if zoom := self._binning.next_zoom(sums):
            return self.query(*zoom)
        share = self.share_for_counts(sums)
        return self.query("counts", self._binning.chosen(sums, share), share)

    def width(self, query: Query) -> int:
        levels = [
            len(each.values) for each in self._chosen.values() if isinstance(each, Categories)
        ]
        return 5 * len(self._chosen) + max(levels, default=0) * (query.name == clustering.QUERY)

    def contributions(self, query: Query, records: Records, on_failure: OnFailure) -> RowVectors:
        if query.name == clustering.QUERY:
            return clustering.clustering_rows(list(self._squares(query.parameters, records)))
        entries = self._counted if query.name == "counts" else self._binning.entries
        layout = self._layout(query.name, query.parameters)
        return layout.rows(entries(query, records), len(records))

    def report(self, counts: Sum, sums: Sequence[Sum]) -> Mapping[str, Any]:
        # Limits that were chosen without a site could cut its values off.
        if any(set(counts.sites) - set(each.sites) for each in sums[: sums.index(counts)]):
            return declined(SITES_CHANGED)
        effects = clustering.design_effects(sums, self._statistics, self.plan.most_rows)
        columns, names = self._described(counts.query.parameters)[0], self._group_names()
        by_column = self._group_sums(counts, effects)
        sizes = [group.rows for group in by_column[0]]
        if not stands_clear(sizes[-1][0], math.sqrt(sizes[-1][1])):
            return declined(TOO_FEW)
        place = {"column": EVERYONE, "category": None, "statistic": "count"}
        table = [
            place | {"group": group} | figures(around(size, math.sqrt(noise), least=0))
            for group, (size, noise) in zip(names, sizes, strict=True)
        ]
        for name, column, groups in zip(self._chosen, columns, by_column, strict=True):
            for at, (group, own) in enumerate(zip(names, groups, strict=True)):
                first = groups[0] if 0 < at < len(self._groups.values) else None
                rows = [*column.rows(own, first), *column.missing_rows(own)]
                table += [place | {"column": name, "group": group} | row for row in rows]
        notes = self._notes(counts.noise, dict(zip(self._chosen, columns, strict=True)), by_column)
        if any(row["estimate"] is None for row in table):
            notes.append("A figure is withheld where too few records stand behind it.")
        return {"table": table, "notes": notes, "declined": None}

    def _notes(
        self, noise: float, columns: Mapping[str, DescribedColumn], sums: list[list[GroupSums]]
    ) -> list[str]:
        notes = ["Percentages of categories are among the values that are not missing."]
        if by := self._asked.by:
            notes.append(
                f"Records that lack {by!r} are left out. A standardised difference (smd) is "
                f"against {by} = {self._groups.values[0]}."
            )
        for (name, column), groups in zip(columns.items(), sums, strict=True):
            if not isinstance(column, DescribedNumber):
                continue
            span = f"{column.limits[0]:.4g} to {column.limits[1]:.4g}"
            if any(map(column.cuts_off, groups)):
                notes.append(
                    f"{name!r} has values beyond the {span} that were foreseen, so its mean is "
                    "withheld there. Give it log = true, or set narrow = false."
                )
            elif noise and column.limits != (column.column.low, column.column.high):
                notes.append(
                    f"The mean and deviation of {name!r} are of values limited to {span}. Outliers "
                    f"beyond that go unseen if a group has fewer than about {3 * noise:.0f}."
                )
        return notes

    def _layout(self, name: str, parameters: np.ndarray) -> CellLayout:
        if name != "counts":
            return self._binning.layout(name, parameters)
        groups, columns = len(self._groups.values), self._described(parameters)[0]
        tables = [table for column in columns for table in column.tables(groups)]
        return CellLayout([NoisedCells((groups,)), *tables])

    def _described(self, parameters: np.ndarray) -> tuple[list[DescribedColumn], np.ndarray]:
        """The columns as the parameters bin them, and the rest of the parameters."""
        columns: list[DescribedColumn] = []
        for column in self._chosen.values():
            if isinstance(column, Categories):
                columns.append(DescribedCategory(column))
                continue
            low, high, step, count = parameters[:4].tolist()
            cuts, parameters = np.split(parameters[4:], [int(count)])
            columns.append(DescribedNumber(column, (low, high), cuts, step, self._asked.quantiles))
        return columns, parameters

    def _counted(self, query: Query, records: Records) -> Iterator[Entries]:
        groups = self._groups.read(records)
        yield groups, 1.0
        for column in self._described(query.parameters)[0]:
            yield from column.entries(records, groups)

    def _group_names(self) -> list[Any]:
        return [*self._groups.values, *[EVERYONE] * bool(self._asked.by)]

    def _group_sums(self, counts: Sum, effects: np.ndarray) -> list[list[GroupSums]]:
        """By column, and then as in `_group_names`."""
        columns, groups = self._described(counts.query.parameters)[0], len(self._groups.values)
        sizes, *rest = self._layout("counts", counts.query.parameters).split(counts.values)
        remaining, noise = iter(rest), counts.noise**2
        tables = [[next(remaining) for _ in column.tables(groups)] for column in columns]
        for own in tables:
            own[0] = self.whole(own[0], noise)
        # Each table of counts tells a group's size again, the better the fewer cells it has.
        weights = np.array([1, *(1 / own[0].shape[1] for own in tables)])
        sizes = self.whole(
            weights @ [sizes, *(own[0].sum(axis=1) for own in tables)] / weights.sum(), noise
        )
        size_noise, found = noise / weights.sum(), []
        for own, effect in zip(tables, effects.reshape(len(columns), -1, 2), strict=True):
            found.append(
                [
                    GroupSums(
                        [table[at] for table in own], (sizes[at], size_noise), noise, *effect[0]
                    )
                    for at in range(groups)
                ]
            )
            if self._asked.by:
                everyone = [table.sum(axis=0) for table in own], (sizes.sum(), groups * size_noise)
                found[-1].append(GroupSums(*everyone, groups * noise, *effect[1]))
        return found

    def _centres(self, counts: Sum) -> np.ndarray:
        """The parameters of the counts, then for each column and group its share of missing
        values and its centres."""
        columns, parts = self._described(counts.query.parameters)[0], [counts.query.parameters]
        for column, groups in zip(
            columns, self._group_sums(counts, np.ones(self._statistics)), strict=True
        ):
            for own in groups:
                missing = np.clip(own.tables[0][-1] / max(own.rows[0], 1), 0, 1)
                parts.append(np.append(missing, column.centres(own)))
        return np.concatenate(parts)

    def _squares(self, parameters: np.ndarray, records: Records) -> Iterator[np.ndarray]:
        columns, rest = self._described(parameters)
        own, lines = self._groups.read(records), len(self._group_names())
        for column, source in zip(columns, self._chosen.values(), strict=True):
            width = 1 + (len(source.values) if isinstance(source, Categories) else 2)
            centres, rest = rest[: lines * width].reshape(lines, width), rest[lines * width :]
            for groups in [own, np.full(len(records), lines - 1)][: 2 if self._asked.by else 1]:
                residuals = column.residuals(records, centres[groups, 1:])
                yield clustering.squares_within(residuals, groups, records)
                yield clustering.squares_within(
                    source.is_missing(records) - centres[groups, 0], groups, records
                )
