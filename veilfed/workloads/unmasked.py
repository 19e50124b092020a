"""A study run many times in one process: its own code, clipping and noise, but no masks or files.

This is for measuring a study on made-up or public records. It keeps no ledger.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dp.gate import Spend
from dp.randomness import Randomness
from protocol.keys import Identity
from protocol.roster import Roster
from veilfed.agreement.agreement import Agreement
from veilfed.data.records import Records
from veilfed.plan.loading import PlanSource, load_plan, plain
from veilfed.workloads.base import RoundSum, SiteWork, State, Turn
from veilfed.workloads.memory import Memory
from veilfed.workloads.pacing import Unpaced
from veilfed.workloads.registry import terms_of
from veilfed.workloads.studies.state import sums_in, with_query
from veilfed.workloads.studies.study import Query, Sum
from veilfed.workloads.studies.workload import StudyWorkload, study_maker


class UnmaskedStudy:
    """Make one for a plan and the declared sizes, and run it on as many data sets as you like."""

    def __init__(self, plan: PlanSource, sizes: Mapping[str, int]) -> None:
        cards = [Identity.generate(site).card for site in sizes]
        roster = Roster.create(Identity.generate("coordinator").card, cards, dict(sizes))
        self.terms = terms_of(Agreement.create(load_plan(plan), roster, {}, seed=0))
        self.plan, self.workload = self.terms.plan, StudyWorkload(self.terms, deployed=False)
        self.study = study_maker(self.plan, self.terms.sizes)()

    def sums(
        self,
        sites: Mapping[str, Records],
        seed: int,
        *,
        noise: bool = True,
        absent: Callable[[int], Collection[str]] = lambda query: (),
    ) -> list[Sum]:
        """Without `noise` none is added, but the bounds stay, and the study expects it as before.

        `absent` names the sites that miss the query of this number, counted from 1.
        """
        workload, seeded = self.workload, Randomness.seeded(seed)
        streams = {site: seeded.derive(site) for site in sites}
        works = {
            site: workload.at_site(site, sites[site], own.derive("coins"), own, Unpaced())
            for site, own in streams.items()
        }
        state, number = workload.first_state(), 1
        while (shape := workload.shape(state)) and shape.size:
            present = [site for site in sites if site not in absent(number)]
            asked, total = workload.for_sites(state), np.zeros(shape.size)
            for site in present:
                total += self._answer(works[site], site, asked, streams[site].derive(number), noise)
            state = workload.apply(state, RoundSum(number, present, total, 1.0, (), None))
            number += 1
        return sums_in(state, self.terms)

    def result(self, sites: Mapping[str, Records], seed: int, **options: Any) -> dict[str, Any]:
        """The options are those of `sums`."""
        found = self.study.result(self.sums(sites, seed, **options))
        return json.loads(json.dumps(plain(found)))

    def exact_sums(self, site: str, records: Records, queries: Sequence[Query]) -> list[np.ndarray]:
        """What the site's gate adds its noise to, in units of each query's bound."""
        stream = Randomness.seeded(0)
        work = self.workload.at_site(site, records, stream, stream, Unpaced())
        return [self._answer(work, site, with_query({}, 1, q), stream, False) for q in queries]

    def _answer(
        self, work: SiteWork, site: str, asked: State, stream: Randomness, noise: bool
    ) -> np.ndarray:
        shape = self.workload.shape(asked)
        assert shape
        spend = Spend(self.terms.any_site, shape.share, False, stream)
        if not noise:
            spend.mechanism = replace(spend.mechanism, noise_multiplier=0.0)
        return work.one_sum(spend, Turn(site, 1, 1, asked, {}, Memory(Path()), stream, 1.0), 1.0)
