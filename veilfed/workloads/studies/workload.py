"""Runs a study: its queries are the rounds, and only the gate sees what a row contributes."""

import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from dp.gate import Spend
from dp.history import ROUNDING
from dp.queries import RowVectors, bounded_sum, row_masses
from dp.randomness import NORMAL_BOUND, Randomness
from secure_agg.errors import PeerError
from veilfed.agreement.files import write_atomically
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.plan.loading import plain
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import describe_failure, load_reference
from veilfed.workloads.base import Outcome, RoundSum, Shape, SiteWork, State, Turn, Workload
from veilfed.workloads.pacing import MadeUp, Unpaced
from veilfed.workloads.site_records import SiteRecords
from veilfed.workloads.studies.built_in import built_in_study
from veilfed.workloads.studies.columns import made_up_records
from veilfed.workloads.studies.evaluation import evaluation_for
from veilfed.workloads.studies.state import (
    MAX_BYTES,
    MAX_VALUES,
    budget_share,
    open_number,
    open_query,
    pack_sums,
    site_noise,
    sums_in,
    unpack_sums,
    with_query,
    with_sum,
)
from veilfed.workloads.studies.statistics import Statistics
from veilfed.workloads.studies.study import MAX_SIZE, OnFailure, Query, Study, Sum
from veilfed.workloads.weighting import BySize

log = logging.getLogger(__name__)

CHUNK_VALUES = 2**16
# A site is told if more than this share of its rows are scaled down.
OFTEN = 0.1
# Room in the fixed-point grid for a site that holds this many times what the largest declared.
UNDERSTATEMENT = 32


def study_maker(plan: Plan, sizes: Mapping[str, int] | None = None) -> Callable[..., Study]:
    """What it gives takes a site's position, if the study is to read that site's rows.

    For a user's own study this runs their code, and later edits to its file change nothing.
    """
    if plan.study is None:
        return lambda site=0: Statistics(plan) if plan.statistics else evaluation_for(plan)
    if plan.own_study is None:
        return partial(built_in_study(plan.study.name), plan, sizes or {})
    found = load_reference(plan.folder, plan.study.name)
    if not (isinstance(found, type) and issubclass(found, Study)):
        raise VeilfedError(f"{plan.study.name} is not a subclass of veilfed.Study.")

    def make(site: int = 0) -> Study:
        with users_code(plan, "to start"):
            study = found(plan)
        study.sizes, study.site = MappingProxyType(sizes or {}), site
        return study

    return make


@contextmanager
def users_code(plan: Plan, when: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if plan.study is None:
            raise
        raise VeilfedError(
            f"The study {plan.study.name!r} fails {when}: {describe_failure(error)}."
        ) from error


class StudyWorkload(Workload):
    """Making one tries a user's study from end to end, so that a fault in it costs nothing.

    Rows go to a study object of their own, which is then dropped with all that it has seen.
    """

    most_values, most_bytes = MAX_SIZE, MAX_BYTES

    def __init__(self, terms: RunTerms, deployed: bool, module: Any = None) -> None:
        super().__init__(terms)
        self.weighting = BySize(task_for(self.plan.task), self.plan.rounds)
        self.use(study_maker(self.plan, terms.sizes), deployed, module)
        self.notes, self._warned = self._study.notes, set[str]()
        self._example = made_up_records(self.plan.task)
        self._study.selects(self._example)  # a filter that does not fit the columns raises
        if self.plan.own_study:
            self._rehearse()

    def use(self, make: Callable[..., Study], deployed: bool = False, module: Any = None) -> None:
        """An attack puts its own study in the place of the plan's."""
        self._make, self._study = make, make()
        self._features = self._study.features(deployed, module)

    def at_site(
        self, site: str, records: Records, coins: Randomness, fresh: Randomness, pacer: Unpaced
    ) -> SiteWork:
        make = partial(self._make, list(self.terms.sizes).index(site))
        example, warn = self._example, partial(self._warn, site)
        if self.plan.study:
            study, made_up = make(), MadeUp(example, self.plan.most_rows)

            def as_if_all(rows: Records) -> Records:
                return rows.select_rows(study.selects(rows) | True)

            with pacer.working(pacer.allowance("rows", as_if_all, self.terms.sizes[site], made_up)):
                records = records.select_rows(study.selects(records))
            if not len(records):
                warn("unselected", "no row has the values that the study needs")
        held = SiteRecords(self.terms, site, records, example, self._features, coins, fresh, pacer)
        # A built-in study has allowed for its own bounds.
        return _SiteStudy(make, held, warn, warns_of_rows=self.plan.own_study is not None)

    def first_state(self) -> State:
        query = self._ask([])
        assert query
        return with_query({}, 1, query)

    def shape(self, state: State) -> Shape | None:
        if query := open_query(state):
            return Shape(query.size, budget_share(self.terms, query))
        return Shape(0) if any(key.endswith("/failed") for key in state) else None

    def bound(self, state: State) -> float:
        noise = site_noise(self.terms, _asked(state))
        return UNDERSTATEMENT * max(self.terms.sizes.values()) + NORMAL_BOUND * noise

    def apply(self, state: State, summed: RoundSum) -> State:
        state = with_sum(
            state,
            summed.round,
            summed.values * _asked(state).bound,
            np.isin(list(self.terms.sizes), summed.sites),
        )
        try:
            with users_code(self.plan, f"after query {summed.round}"):
                query = self._ask(sums_in(state, self.terms))
        except VeilfedError as error:  # the sums are paid for, and must not be lost
            log.warning("%s It ends here.", error)
            return state | {f"{summed.round}/failed": np.ones(1, np.uint8)}
        return state if query is None else with_query(state, summed.round + 1, query)

    def for_sites(self, state: State) -> State:
        prefix = f"{open_number(state)}/"
        return {key: array for key, array in state.items() if key.startswith(prefix)}

    def final(self, state: State) -> State:
        return state

    def pack(self, state: State) -> bytes:
        return pack_sums(state)

    def unpack(self, payload: bytes, whole: bool) -> State:
        if (state := unpack_sums(payload, self.terms, self._study)) is None:
            raise PeerError("The query or the sums are malformed.")
        return state

    def result(self, state: State) -> State:
        return state

    def save(
        self, outcome: Outcome, folder: RunFolder, site: str = "", secrets: Path | None = None
    ) -> None:
        write_atomically(folder.sums, pack_sums(outcome.state))

    def _warn(self, site: str, kind: str, fault: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("At %s, %s. This stays at the site, and is shown once.", site, fault)

    def _ask(self, sums: list[Sum]) -> Query | None:
        if (query := self._study.ask(sums)) is None and sums:
            return None
        if not isinstance(query, Query):
            raise TypeError(f"`ask` must give a veilfed.Query, not {query!r:.80}")
        queries = [*(each.query for each in sums), query]
        if len(queries) > self.plan.rounds:
            raise ValueError(f"it asks more than study.queries = {self.plan.rounds}. Raise that")
        if (shares := sum(each.share for each in queries)) > 1 + ROUNDING:
            raise ValueError(f"the shares of its queries add up to {shares:.6g}, which is over 1")
        if sum(each.size + each.parameters.size for each in queries) > MAX_VALUES:
            raise ValueError(f"its sums and parameters have more than {MAX_VALUES:,} values")
        return query

    def _rehearse(self) -> None:
        def stop(error: Exception) -> None:
            raise error

        plan, sizes, sums = self.plan, self.terms.sizes, list[Sum]()
        present, missing = (made_up_records(plan.task, missing) for missing in (False, True))
        with users_code(plan, "on made-up rows"), np.errstate(all="ignore"):
            while (query := self._ask(sums)) is not None:
                mean = _exact_sum(self._make(), query, present, stop) * query.bound / len(present)
                noise = site_noise(self.terms, query) * query.bound * math.sqrt(len(sizes))
                sums.append(Sum(query, mean * sum(sizes.values()), noise, tuple(sizes)))
            json.dumps(plain(self._study.result(sums)))
        with users_code(plan, "on a made-up row with missing values, which are None"):
            for each in sums:
                _exact_sum(self._make(), each.query, missing, stop)


class _SiteStudy(SiteWork):
    def __init__(
        self,
        make: Callable[[], Study],
        held: SiteRecords,
        warn: Callable[[str, str], None],
        warns_of_rows: bool,
    ) -> None:
        self._make, self._held, self._warn, self._warns_of_rows = make, held, warn, warns_of_rows

    def one_sum(self, spend: Spend, turn: Turn, weight: float) -> np.ndarray:
        held, query = self._held, _asked(turn.state)

        def made_up(records: Records) -> np.ndarray:
            noise = Randomness.seeded(0).normal(query.size)
            return noise + _exact_sum(self._make(), query, records, lambda error: None)

        with held.timed(object(), made_up, held.declared), np.errstate(all="ignore"):
            records = held.select(held.train)
            masses = weight * row_masses(records.owners, len(records))
            return spend.query(self._watched(query, records), masses, query.size, query.bound)

    def trial(self) -> str:
        query = self._make().ask([])
        assert query
        for _ in self._watched(query, self._held.select(self._held.train)):
            pass
        return f"Study: its first query, of {query.size:,} values, ran on a few records"

    def _watched(self, query: Query, records: Records) -> Iterator[RowVectors]:
        """Tells the site's own operator of rows that would make a sum mislead."""
        errors: Counter[str] = Counter()
        rows, long, empty = f"of {len(records):,} rows in the query {query.name!r}", 0, 0
        for chunk in _chunks(
            self._make(), query, records, lambda e: errors.update([describe_failure(e)])
        ):
            squares = np.einsum("ij,ij->i", chunk.amounts, chunk.amounts)
            long, empty = (
                long + (squares > 1.001 * query.bound**2).sum(),
                empty + (squares == 0).sum(),
            )
            yield chunk
        if errors:
            cause = errors.most_common(1)[0][0]
            self._warn("failed", f"the study failed on {errors.total():,} {rows}: {cause}")
        if not self._warns_of_rows:
            return
        if long > OFTEN * len(records):
            self._warn("long", f"{long:,} {rows} were longer than its bound, and were scaled down")
        if empty == len(records) > 0:
            self._warn("empty", f"none {rows} added anything")


def _asked(state: State) -> Query:
    query = open_query(state)
    assert query  # no round starts from a state without a shape
    return query


def _chunks(
    study: Study, query: Query, records: Records, failed: OnFailure
) -> Iterator[RowVectors]:
    rows = max(1, max(CHUNK_VALUES, query.size) // study.width(query))
    starts = np.arange(0, len(records), rows)
    if records.owners is not None:  # a person's rows stay together
        starts = np.unique(records.unit_starts[records.owners[starts]])
    for start, stop in pairwise([*starts, len(records)]):
        yield study.contributions(query, records.select_rows(slice(start, stop)), failed)


def _exact_sum(study: Study, query: Query, records: Records, failed: OnFailure) -> np.ndarray:
    """Only for made-up rows, and for a trial whose result is dropped."""
    with np.errstate(all="ignore"):
        chunks, masses = _chunks(study, query, records, failed), np.ones(len(records))
        return bounded_sum(chunks, masses, query.size, query.bound)
