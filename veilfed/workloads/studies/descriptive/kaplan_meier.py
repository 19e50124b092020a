"""Survival curves by group: how far follow-up goes, where events crowd, then counts by time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.descriptive import KaplanMeierPlan
from veilfed.plan.plan import Plan
from veilfed.text import listed
from veilfed.workloads.studies.built_in import bins_of, declined
from veilfed.workloads.studies.descriptive import clustering
from veilfed.workloads.studies.descriptive.counting import TOO_FEW, CountingStudy
from veilfed.workloads.studies.descriptive.survival_curves import (
    PARTS,
    LifeTable,
    log_rank,
    shares_seen,
)
from veilfed.workloads.studies.intervals import LEAST_COUNT
from veilfed.workloads.studies.study import OnFailure, Query, Sum

FOLLOW_UP_SHARE, EVENTS_SHARE = 0.06, 0.05
# Each is a factor of sqrt(2) shorter than the next, so a range may be 16,000 times too long.
FOLLOW_UP_BINS = 29
FOLLOW_UP_DEVIATIONS = 3.2
LEAST_BINS, MOST_NOISED_BINS = 8, 100
# The first bin is split while more than this share of all records end in its last three quarters.
STEEP = 0.2
# Without noise, bins are so fine that whole times each have their own.
MOST_EXACT_BINS, MOST_EXACT_CELLS = 40_000, 80_000
# Per person, the design effect is measured after these shares of a curve, and for the test.
MEASURED_AT = (0.15, 0.5, 1.0)


class KaplanMeier(CountingStudy):
    def __init__(self, plan: Plan, sizes: Mapping[str, int], site: int = 0) -> None:
        super().__init__(plan, sizes, site)
        assert isinstance(plan.study, KaplanMeierPlan)
        self._asked = asked = plan.study
        self._time = time = self.number(asked.time, "study.time")
        self._event_value, self._event = self.event(asked.event, "study.event")
        self._groups = self.groups(asked.by, "study.by")
        if not all(time.low <= each <= time.high for each in asked.times or []):
            raise VeilfedError(
                f"study.times must lie from {time.low:g} up to {time.high:g}, which is the "
                f"range of {asked.time!r}."
            )
        steps = np.arange(1 - FOLLOW_UP_BINS, 1) / 2
        self._follow_up = time.low + (time.high - time.low) * 2**steps

    def selects(self, records: Records) -> np.ndarray:
        missing = self._time.is_missing(records) | self._groups.is_missing(records)
        return super().selects(records) & ~missing & ~np.isnan(self._event(records))

    def query(self, name: str, parameters: np.ndarray, share: float) -> Query:
        if name == "follow-up":
            return Query(FOLLOW_UP_BINS, 1.0, share, name)
        if name == "events":
            return Query(PARTS * (len(parameters) - 1), 1.0, share, name, parameters)
        groups = len(self._groups.values)
        if name == "counts":  # a line for each edge: its time, then the next bin's `shares_seen`
            parameters = parameters.reshape(len(parameters), 2 + PARTS)
            return Query(groups * (2 * len(parameters) - 1), 1.0, share, name, parameters)
        # A line that is too short would fail only at a site with a record in its last bin.
        if parameters.shape[:-1] != (len(MEASURED_AT) + 2, groups) or parameters.shape[2] % 2 == 0:
            raise ValueError("the parameters are not lines like those of the counts")
        return clustering.clustering_query(len(MEASURED_AT) + 1, parameters)

    def ask(self, sums: Sequence[Sum]) -> Query | None:
        if not sums:
            return self.query("follow-up", np.zeros(0), FOLLOW_UP_SHARE)
        last, share = sums[-1], self.share_for_counts(sums)
        if last.query.name == "follow-up" and last.noise:
            return self.query("events", self._edges(last, share - EVENTS_SHARE), EVENTS_SHARE)
        if last.query.name == "follow-up":
            return self.query("counts", _with_even_events(self._edges(last, share)), share)
        if last.query.name == "events":
            bins = _with_even_events(last.query.parameters)
            bins[:-1, 1:] = shares_seen(last.values.reshape(-1, PARTS), last.noise)
            return self.query("counts", bins, share)
        if last.query.name == "counts" and self.per_person:
            return self.query(clustering.QUERY, self._influences(last), clustering.SHARE)
        return None

    def width(self, query: Query) -> int:
        return 8

    def contributions(self, query: Query, records: Records, on_failure: OnFailure) -> RowVectors:
        if query.name == "follow-up":
            bins = np.searchsorted(self._follow_up[:-1], self._time.numbers(records))
            return RowVectors(np.ones((len(records), 1)), bins[:, None])
        if query.name == "events":
            bins, _, parts, event = self._placed(query.parameters, records)
            return RowVectors(event[:, None], (PARTS * bins + parts)[:, None])
        if query.name == "counts":
            return self._counted(query.parameters, records)
        edges, groups = query.parameters[0, 0, ::2], self._groups.read(records)
        amounts, cells = self._counted(_with_even_events(edges), records)
        residuals = (
            query.parameters[1:].reshape(len(MEASURED_AT) + 1, -1)[:, cells] * amounts
        ).sum(2)
        shares = query.parameters[0, :, 1]
        compared = (np.eye(len(shares))[groups] - shares) * residuals[-1][:, None]
        squares = [clustering.squares_within(each, groups, records) for each in residuals[:-1]]
        return clustering.clustering_rows(
            [*squares, clustering.squares_within(compared, 0, records)]
        )

    def report(self, counts: Sum, sums: Sequence[Sum]) -> Mapping[str, Any]:
        lines, edges, table = self._lines(counts), counts.query.parameters[:, 0], []
        *effects, test_effect = clustering.design_effects(
            sums, len(MEASURED_AT) + 1, self.plan.most_rows
        )
        lives = [LifeTable.from_counts(line, counts.noise) for line in lines]
        enough = np.array([len(life.events) > 0 for life in lives])
        if not enough.any():
            return declined(TOO_FEW)
        for group, life in zip(self._groups.values, lives, strict=True):
            if known := len(life.events):
                along = np.interp(np.arange(1, known + 1) / known, MEASURED_AT, effects)
                table += self._rows(group, life, edges[1 : known + 1], along)
        test = log_rank(lines[enough], counts.noise, test_effect) if enough.sum() > 1 else None
        notes = [
            f"The event is {self._asked.event} = {self._event_value}. Records that lack a value "
            "are left out. Each band holds for one time at a time, and a curve ends where too few "
            "are left."
        ]
        if counts.noise:
            notes.append(
                "The numbers at risk are noised too: the first may be off by about "
                f"{2 * counts.noise * lines.shape[1] ** 0.5:,.0f}."
            )
        if not enough.all():
            small = [str(g) for g, has in zip(self._groups.values, enough, strict=True) if not has]
            notes.append(f"Too few records for a curve or the test: {listed(small)}.")
        if not table:
            return declined(
                "No curve reaches a time to report: there is no event, or too few are left."
            )
        found = {"table": table, "test": test, "notes": notes, "declined": None}
        return found | {"start": max(self._time.low, edges[0]), "noised": counts.noise > 0}

    def _rows(
        self, group: Any, life: LifeTable, times: np.ndarray, effects: np.ndarray
    ) -> list[dict[str, Any]]:
        shown = np.full(len(times), True) if life.noise else life.events > 1e-2
        if self._asked.times:
            shown = np.isin(times, self._asked.times)
        names = ("time", "survival", "low", "high", "at_risk")
        rows = np.stack([times, *life.curve(effects), life.at_risk_at_ends], axis=1)[shown].tolist()
        return [{"group": group, **dict(zip(names, row, strict=True))} for row in rows]

    def _placed(self, edges: np.ndarray, records: Records) -> tuple[np.ndarray, ...]:
        """Each row's bin, how far along that it ends, in which part, and whether with an event.

        A time at the top of its range may be a later one that was clamped, so it is censored.
        """
        times = self._time.numbers(records)
        bins = bins_of(times, edges[1:-1])
        along = np.nan_to_num((times - edges[bins]) / (edges[bins + 1] - edges[bins])).clip(0, 1)
        parts = (along * PARTS).astype(np.int64).clip(max=PARTS - 1)
        event = (self._event(records) == 1) & (times <= edges[-1]) & (times < self._time.high)
        return bins, along, parts, event

    def _counted(self, parameters: np.ndarray, records: Records) -> RowVectors:
        lines = parameters.reshape(len(parameters), 2 + PARTS)
        bins, along, parts, event = self._placed(lines[:, 0], records)
        seen = lines[bins, 1] * along + lines[bins, 2 + parts]
        amounts = np.stack([(1 - seen) * ~event, event, seen * ~event], axis=1)
        first = self._groups.read(records) * (2 * len(lines) - 1) + 2 * bins
        return RowVectors(amounts, first[:, None] + np.arange(3))

    def _lines(self, counts: Sum) -> np.ndarray:
        lines = counts.values.reshape(len(self._groups.values), -1).copy()
        lines[:, 1::2] = self.whole(lines[:, 1::2], counts.noise)
        return lines

    def _edges(self, follow_up: Sum, share: float) -> np.ndarray:
        """Round times, up to the end of follow-up, and so few that sampling outweighs the noise."""
        counts, noise, low = follow_up.values, follow_up.noise, self._time.low
        pairs, groups = counts + np.append(0, counts[:-1]), len(self._groups.values)
        filled = np.flatnonzero(pairs > max(FOLLOW_UP_DEVIATIONS * noise * 2**0.5, LEAST_COUNT))
        # A pair also stands out if only its first bin is filled.
        last = filled[-1] if len(filled) else len(counts) - 1
        last -= bool(len(filled) > 1 and counts[last] <= max(noise, LEAST_COUNT / 2))
        end = max(self._follow_up[last], *self._asked.times or [low])
        bins: float = min(MOST_EXACT_BINS, MOST_EXACT_CELLS / groups)
        if noise:
            variance = noise**2 * FOLLOW_UP_SHARE / share
            bins = np.clip(counts.sum() / groups / (2 * variance), LEAST_BINS, MOST_NOISED_BINS)
        step = _round_step((end - low) / bins)
        # Events at the very start get a bin of their own, where that is free or asked for.
        before = not noise or low in (self._asked.times or [])
        multiples = np.arange(math.floor(low / step) - before, math.ceil(end / step) + 1)
        edges = np.round(multiples * step, 3 - math.floor(math.log10(step)))
        steep = max(STEEP * counts.sum(), 8 * noise)
        while noise and self._ending(counts, step / 4, step) > steep:
            step = _round_step(step / 4)
            edges = np.append(edges, low + step)
        return np.union1d(edges.clip(max=self._time.high), self._asked.times or [])

    def _ending(self, counts: np.ndarray, first: float, last: float) -> float:
        """From the counts of the follow-up: how many end between these times after the start."""
        ended = np.interp([first, last], self._follow_up - self._time.low, counts.cumsum())
        return ended[1] - ended[0]

    def _influences(self, counts: Sum) -> np.ndarray:
        """Lines like those of the counts. The first holds the edges and each group's share, and
        the others each cell's residual: for the curves, and then for the test."""
        lines = self._lines(counts)
        found = np.zeros((len(MEASURED_AT) + 2, *lines.shape))
        sizes = lines.sum(axis=1).clip(LEAST_COUNT)
        found[0, :, ::2], found[0, :, 1] = counts.query.parameters[:, 0], sizes / sizes.sum()
        for group, line in enumerate(lines):
            life = LifeTable.from_counts(line, counts.noise)
            usable = int((life.left > LEAST_COUNT).sum())
            for at, part in enumerate(MEASURED_AT, 1):
                found[at, group] = _scaled(life.influence(math.ceil(part * usable)), line)
        pooled = LifeTable.from_counts(lines.sum(axis=0), counts.noise * len(lines) ** 0.5)
        known = len(pooled.events)
        expected = np.cumsum(np.pad(pooled.events / pooled.at_risk, (0, pooled.bins - known)))
        found[-1, :, 1::2], found[-1, :, 2::2] = (
            (np.arange(pooled.bins) < known) - expected,
            -expected,
        )
        return found


def _with_even_events(edges: np.ndarray) -> np.ndarray:
    return np.column_stack([edges, np.ones(len(edges)), np.zeros((len(edges), PARTS))])


def _scaled(influence: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """So that a residual of three deviations is 1, unless none is so large."""
    deviation = math.sqrt(np.average(influence**2, weights=counts.clip(1e-9)))
    return influence / (min(3 * deviation, np.abs(influence).max()) or 1)


def _round_step(least: float) -> float:
    """The next round number. It is whole, or divides 1, so that whole times fall on edges."""
    power = 10.0 ** math.floor(math.log10(least))
    factors = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10) if least >= 100 else (1, 2, 3, 4, 5, 6, 8, 10)
    return power * next(f for f in (factors if least >= 1 else (1, 2, 5, 10)) if f * power >= least)
