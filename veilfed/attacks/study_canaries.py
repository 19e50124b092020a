"""The canary attack on a study, which tests the two things that its epsilon rests on.

That the gate clips and noises each query as the ledger says: the study's queries are asked again
in a real run, with a cell for each canary and an amount far over the bound. And that one unit moves
a sum by no more than the bound, which the gate cannot see to if a study lets one row change
another's vector: extreme units are added to a site's records, under the study's own code.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from dp.queries import RowVectors
from dp.randomness import Randomness
from veilfed.attacks.bounds import gaussian_bound, plain_bound
from veilfed.attacks.canaries import (
    GRADIENT_OVER_CLIP,
    ROWS_OF_A_PERSON,
    CanaryAudit,
    cast_of,
    check_fit,
    guess,
)
from veilfed.attacks.observed import ObservedSimulation
from veilfed.data.records import Records, join_records, map_inputs
from veilfed.data.tasks import SPAN
from veilfed.plan.plan import Plan
from veilfed.plan.settings import AggregationPlan
from veilfed.plan.simulation import SimulationPlan
from veilfed.simulation.partitions import SimulatedData
from veilfed.simulation.simulation import Simulation
from veilfed.workloads.studies.columns import made_up_records
from veilfed.workloads.studies.state import MAX_VALUES
from veilfed.workloads.studies.study import MAX_SIZE, OnFailure, Query, Study, Sum
from veilfed.workloads.studies.workload import StudyWorkload
from veilfed.workloads.unmasked import UnmaskedStudy

# The units that are added, one at a time, to so many of a site's own.
EXTREME_UNITS, ORDINARY_UNITS, UNITS_BESIDE = 16, 4, 200
# A query's parameters are also tried out of order, but for the first, which may lay out the rest.
SHUFFLES, LAID_OUT_BY = 3, 4


class _CellEach(Study):
    """Asks with the bounds and shares of `queries`. A canary's number is its target."""

    def __init__(self, plan: Plan, queries: Sequence[Query], cells: int) -> None:
        super().__init__(plan)
        self._queries, self._cells = queries, cells

    def ask(self, sums: Sequence[Sum]) -> Query | None:
        """Signs alternate, so that noise that is used twice cancels."""
        if len(sums) == len(self._queries):
            return None
        query = self._queries[len(sums)]
        return Query(self._cells, query.bound, query.share, parameters=[(-1) ** len(sums)])

    def selects(self, records: Records) -> np.ndarray:
        return np.ones(len(records), bool)

    def width(self, query: Query) -> int:
        return 1

    def contributions(self, query: Query, records: Records, on_failure: OnFailure) -> RowVectors:
        amount = GRADIENT_OVER_CLIP * query.bound * query.parameters[0]
        return RowVectors(np.full((len(records), 1), amount), records.targets[:, None])


def audit_study(original: Simulation, canaries: int, seed: int) -> CanaryAudit:
    plan, sizes = original.plan, original.job.terms.sizes
    check_fit(plan)
    real, audited = UnmaskedStudy(plan, sizes), min(sizes, key=sizes.__getitem__)
    queries = [each.query for each in real.sums(original.data.sites, seed)]
    canaries = min(canaries, MAX_SIZE - 1, MAX_VALUES // len(queries) - 2)

    quorum, names, honest = cast_of(original)
    held = Randomness.seeded(seed).derive("canaries").uniform(canaries) < 0.5
    # Every site needs a record. The others' points at a spare cell.
    sites = dict.fromkeys(names, _numbered(np.array([canaries]), plan))
    sites[honest[0]] = _numbered(np.flatnonzero(held), plan)
    aggregation = AggregationPlan(min_sites=quorum.min_sites, colluders=quorum.colluders)
    stand_in = plan.model_copy(update={"aggregation": aggregation, "simulation": SimulationPlan()})
    data = SimulatedData(sites, sites[names[-1]], {}, plan.task)
    run = ObservedSimulation(stand_in, seed=seed, data=data)
    workload = cast(StudyWorkload, run.job.workload)
    workload.use(lambda site=0: _CellEach(run.plan, queries, canaries + 1))
    # The fewest survivors bring the least noise.
    run.absent = names[quorum.min_sites :]
    sums: dict[str, Any] = defaultdict(float)

    def add(site: str, number: int, values: np.ndarray) -> None:
        # The best test weighs each query by its share.
        sums[site] += (-1) ** (number - 1) * queries[number - 1].share * values[:canaries]

    run.on_release = add
    claim = run.play()["sites"][honest[0]]
    scores = np.sum([sums[site] for site in honest], axis=0)
    known = np.sum([sums[site] for site in names[len(honest) : quorum.min_sites]], axis=0)
    guesses = guess(scores, known, held)
    return CanaryAudit(
        audited,
        1.0,
        len(queries),
        guesses.members + guesses.outsiders,
        claim["epsilon"],
        claim["delta"],
        gaussian_bound(guesses, claim["delta"]),
        plain_bound(guesses, claim["delta"]),
        largest_shift=_largest_shift(real, audited, original.data.sites[audited], queries),
    )


def _numbered(numbers: np.ndarray, plan: Plan) -> Records:
    rows = ROWS_OF_A_PERSON if plan.unit == "person" else 1
    numbers = numbers.repeat(rows)
    return Records(np.zeros((len(numbers), 0), np.float32), numbers, numbers if rows > 1 else None)


def _largest_shift(
    real: UnmaskedStudy, site: str, records: Records, queries: Sequence[Query]
) -> float:
    queries = [*queries, *_crafted(real.study, queries)]
    count = min(records.units, UNITS_BESIDE)
    beside = records.select_units(np.arange(count), real.plan.most_rows, np.zeros(count))
    without, shifts = real.exact_sums(site, beside, queries), [0.0]
    for unit in _added_units(real, records):
        found = real.exact_sums(site, join_records([unit, beside]), queries)
        shifts += [float(np.linalg.norm(a - b)) for a, b in zip(found, without, strict=True)]
    return max(shifts)


def _crafted(study: Study, queries: Sequence[Query]) -> Iterator[Query]:
    """What a lying coordinator could send in their place, and a site would answer."""
    random = np.random.default_rng(0)
    for query in queries:
        others = [100 * query.parameters]
        if query.parameters.ndim and len(query.parameters) > LAID_OUT_BY:
            head, rest = np.split(query.parameters, [LAID_OUT_BY])
            others += [np.concatenate([head, random.permutation(rest)]) for _ in range(SHUFFLES)]
        for change in ({"bound": query.bound / 100}, *({"parameters": each} for each in others)):
            with suppress(ValueError):
                if study.asks(crafted := replace(query, **change)):
                    yield crafted


def _added_units(real: UnmaskedStudy, records: Records) -> Iterator[Records]:
    """Units at the ends of every range, and a few like the site's own, which a filter may need."""
    made_up = made_up_records(real.plan.task)
    extreme = Records(map_inputs(lambda x: SPAN * np.sign(x), made_up.inputs), made_up.targets)
    rows = ROWS_OF_A_PERSON if real.plan.unit == "person" else 1
    for source, most in ((extreme, EXTREME_UNITS), (records, ORDINARY_UNITS)):
        for row in np.flatnonzero(real.study.selects(source))[:most]:
            unit = source.select_rows(np.full(rows, row))
            yield Records(unit.inputs, unit.targets, np.zeros(rows, int) if rows > 1 else None)
