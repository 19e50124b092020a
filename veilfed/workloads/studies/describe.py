"""A paper's first table, by group: where each number lies, then one query for every figure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.descriptive import MAX_DESCRIBED, MOST_ZOOMS, DescribePlan
from veilfed.plan.plan import Plan
from veilfed.workloads.studies import clustering, zoom
from veilfed.workloads.studies.built_in import declined
from veilfed.workloads.studies.columns import Categories, Numbers
from veilfed.workloads.studies.counting import EVERYONE, TOO_FEW, CountingStudy, figures
from veilfed.workloads.studies.described_columns import (
    DescribedCategory,
    DescribedColumn,
    DescribedNumber,
    GroupSums,
)
from veilfed.workloads.studies.intervals import LEAST_COUNT, around, stands_clear
from veilfed.workloads.studies.study import OnFailure, Query, Sum
from veilfed.workloads.studies.summaries import MOMENT_WEIGHTS
from veilfed.workloads.studies.tally import CellLayout, Entries, NoisedCells

MAX_CATEGORIES = 200
# A zoom takes the share at which the count is this many deviations of its noise, within limits.
ZOOM_SIGNAL, LEAST_ZOOM_SHARE, MOST_ZOOM_SHARE = 150, 0.01, 0.06
# The first zoom counts the values that have 0, 1, 2 and more decimals, with this amount.
MOST_DECIMALS, DECIMALS_AMOUNT = 2, 0.7
# Limits that keep more than this share of a range are not worth the risk of cutting values off.
WORTH_NARROWING = 0.5
LEAST_BINS, MOST_NOISED_BINS, MOST_EXACT_BINS, MOST_EXACT_CELLS = 6, 200, 2000, 300_000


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
                self.groups(name, "study.columns", MAX_CATEGORIES)
        self._numbers = [each for each in self._chosen.values() if isinstance(each, Numbers)]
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
        if not sums and self._numbers:
            return self.query(
                "first zoom", _packed([zoom.Whereabouts()] * len(self._numbers)), MOST_ZOOM_SHARE
            )
        if not sums:
            return self.query("counts", np.zeros(0), self.share_for_counts(sums))
        last = sums[-1]
        if last.query.name == clustering.QUERY or (
            last.query.name == "counts" and not self.per_person
        ):
            return None
        if last.query.name == "counts":
            return self.query(clustering.QUERY, self._centres(last), clustering.SHARE)
        unit_noise = last.noise * math.sqrt(last.query.share) / last.query.bound
        categories = len(self._chosen) - len(self._numbers)
        bound = math.sqrt(
            1 + categories + len(self._numbers) * (1 + MOMENT_WEIGHTS @ MOMENT_WEIGHTS)
        )
        found, total = self._zoomed(last, negligible=unit_noise * bound / 4), max(last.values[0], 1)
        moving = sum(not each.settled for each in found)
        if moving and len(sums) < MOST_ZOOMS:
            share = (ZOOM_SIGNAL * unit_noise / total) ** 2 * (1 + moving)
            return self.query(
                "zoom", _packed(found), min(max(share, LEAST_ZOOM_SHARE), MOST_ZOOM_SHARE)
            )
        share = self.share_for_counts(sums)
        bins = self._bins(total / len(self._groups.values), unit_noise * bound / math.sqrt(share))
        parts = zip(self._numbers, found, self._steps(sums[0]), strict=True)
        return self.query("counts", np.concatenate([self._binning(*p, bins) for p in parts]), share)

    def width(self, query: Query) -> int:
        return 5 * len(self._chosen) + (
            MAX_CATEGORIES // 4 if query.name == clustering.QUERY else 1
        )

    def contributions(self, query: Query, records: Records, on_failure: OnFailure) -> RowVectors:
        if query.name == clustering.QUERY:
            return clustering.clustering_rows(list(self._squares(query.parameters, records)))
        entries = self._counted if query.name == "counts" else self._zoom_entries
        return self._layout(query.name, query.parameters).rows(
            entries(query, records), len(records)
        )

    def report(self, counts: Sum, sums: Sequence[Sum]) -> Mapping[str, Any]:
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
                    f"The mean and deviation of {name!r} are of values limited to {span}. The sums "
                    f"show none beyond, but could miss about {3 * noise:.0f} in a group."
                )
        return notes

    def _layout(self, name: str, parameters: np.ndarray) -> CellLayout:
        groups = len(self._groups.values)
        if name == "counts":
            tables = [t for column in self._described(parameters)[0] for t in column.tables(groups)]
            return CellLayout([NoisedCells((groups,)), *tables])
        moving = sum(not each.settled for each in _unpacked(parameters, len(self._numbers)))
        tables = [NoisedCells((1,)), *[NoisedCells((zoom.CELLS,))] * moving]
        if name == "first zoom":
            tables += [NoisedCells((MOST_DECIMALS + 2,), DECIMALS_AMOUNT)] * len(self._numbers)
        return CellLayout(tables)

    # Finding where each number lies.

    def _zoom_entries(self, query: Query, records: Records) -> Iterator[Entries]:
        yield 0, 1.0
        for column, found in zip(
            self._numbers, _unpacked(query.parameters, len(self._numbers)), strict=True
        ):
            if not found.settled:
                yield found.cells(column.read(records).clip(0, 1)), 1.0
        for column in self._numbers if query.name == "first zoom" else ():
            values = column.numbers(records)
            shifted = values * 10 ** np.arange(MOST_DECIMALS + 1)[:, None]
            decimals = (np.abs(shifted - np.rint(shifted)) > 1e-6).sum(axis=0)
            yield decimals, DECIMALS_AMOUNT * ~np.isnan(values)

    def _zoomed(self, last: Sum, negligible: float) -> list[zoom.Whereabouts]:
        total, *tables = self._layout(last.query.name, last.query.parameters).split(last.values)
        histograms = iter(tables)
        return [
            each if each.settled else each.after(next(histograms), total[0], last.noise, negligible)
            for each in _unpacked(last.query.parameters, len(self._numbers))
        ]

    def _steps(self, first: Sum) -> list[float]:
        """For each number: 1, 0.1 or 0.01 if its values are clearly multiples of that, or else 0."""
        tables = self._layout(first.query.name, first.query.parameters).split(first.values)

        def step(counts: np.ndarray) -> float:
            for decimals in range(MOST_DECIMALS + 1):
                coarse, finer = np.split(counts, [decimals + 1])
                if stands_clear(
                    coarse.sum(), first.noise * len(coarse) ** 0.5
                ) and finer.sum() < max(2.5 * first.noise * len(finer) ** 0.5, LEAST_COUNT):
                    return 10.0**-decimals
            return 0.0

        return [step(counts) for counts in tables[-len(self._numbers) :]]

    def _bins(self, rows: float, noise: float) -> int:
        """So many that the interval of a group's median is about as wide as a bin."""
        if not noise:
            return min(
                MOST_EXACT_BINS, MOST_EXACT_CELLS // len(self._groups.values) // len(self._numbers)
            )
        bins = np.arange(LEAST_BINS, MOST_NOISED_BINS + 1)
        errors = np.sqrt(max(rows, 1) + noise**2 * bins) / (2 * max(rows, 1))
        return min(LEAST_BINS + int((3 * errors * bins < 1).sum()), MOST_NOISED_BINS)

    def _binning(
        self, column: Numbers, found: zoom.Whereabouts, step: float, bins: int
    ) -> np.ndarray:
        """A number's parameters: its limits, the step of its values, how many cuts, and the cuts."""
        low, high = column.value_at(np.array(found.limits)).clip(column.low, column.high).tolist()
        low, high = (
            low if found.limits[0] else column.low,
            high if found.limits[1] < 1 else column.high,
        )
        if not self._asked.narrow or high - low > WORTH_NARROWING * (column.high - column.low):
            low, high = column.low, column.high
        shares = np.arange(1, bins) / bins
        # No quantile that is asked for may lie in an outer bin, which has no known end.
        outer = np.array(
            [
                min(self._asked.quantiles, default=1) / 2,
                (1 + max(self._asked.quantiles, default=0)) / 2,
            ]
        )
        places = found.cuts(np.append(shares, outer[[outer[0] < shares[0], outer[1] > shares[-1]]]))
        if bins > MOST_NOISED_BINS:  # cells are free, so they also serve where the curve is wrong
            places = np.append(places, found.view[0] + shares * np.ptp(found.view))
        cuts = np.append(column.value_at(places).clip(low, high), [low, high])
        if step:  # cuts and limits lie halfway between the values that there can be
            low = max((math.ceil(low / step) - 0.5) * step, column.low) if low > column.low else low
            cuts = np.append((np.floor(cuts / step) + 0.5) * step, low)
            high = (
                min((math.floor(high / step) + 0.5) * step, column.high)
                if high < column.high
                else high
            )
        cuts = np.unique(cuts[(cuts > column.low) & (cuts < column.high)])
        high = high if high > low else column.high
        return np.concatenate([[low, high, step, len(cuts)], cuts])

    # Counting.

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

    # How far a person's rows go together.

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


def _packed(found: Sequence[zoom.Whereabouts]) -> np.ndarray:
    return np.array([[*f.limits, *f.view, *(f.curve or (0, 0, 0)), f.settled] for f in found])


def _unpacked(parameters: np.ndarray, count: int) -> list[zoom.Whereabouts]:
    return [
        zoom.Whereabouts(
            (low, high), (first, last), (median, scale, skew) if scale else None, bool(settled)
        )
        for low, high, first, last, median, scale, skew, settled in parameters.reshape(
            count, 8
        ).tolist()
    ]
