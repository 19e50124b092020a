"""A site's records as every workload holds them: each person's rows bounded, and all work timed."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import numpy as np

from dp.randomness import Randomness
from veilfed.agreement.terms import RunTerms
from veilfed.data.records import Records
from veilfed.workloads.pacing import MadeUp, Unpaced


class SiteRecords:
    """`prepare`, if given, turns each row into fixed features. `example` holds made-up rows."""

    def __init__(
        self,
        terms: RunTerms,
        site: str,
        records: Records,
        example: Records,
        prepare: Callable[[Records], Records] | None,
        coins: Randomness,
        fresh: Randomness,
        pacer: Unpaced,
    ) -> None:
        self.pacer, self._fresh, self._most_rows = pacer, fresh, terms.plan.most_rows
        self.declared = terms.sizes[site]
        self._made_up, seconds = MadeUp(example, self._most_rows), 0.0
        if prepare:
            seconds = self.allowance("features", prepare, self.declared)
            self._made_up = MadeUp(prepare(example), self._most_rows)
        with pacer.working(seconds):
            if prepare and self._most_rows:
                records = self._select(records, np.arange(records.units), coins.derive("rows"))
            self._records = prepare(records) if prepare else records
            held_out = coins.uniform(self._records.units) < terms.demand.validation_share
            self.train = np.flatnonzero(~held_out)
            self.scored = np.flatnonzero(held_out) if terms.demand.validation_share else self.train

    def select(self, units: np.ndarray) -> Records:
        return self._select(self._records, units, self._fresh)

    def allowance(self, key: Hashable, work: Callable[[Records], object], units: float) -> float:
        return self.pacer.allowance(key, work, units, self._made_up)

    def timed(
        self, key: Hashable, work: Callable[[Records], object], units: float
    ) -> AbstractContextManager[None]:
        """Around `work` on a random number of units with this mean."""
        return self.pacer.working(self.allowance(key, work, units))

    def _select(self, records: Records, units: np.ndarray, randomness: Randomness) -> Records:
        if self._most_rows is None:
            return records.select_units(units)
        return records.select_units(units, self._most_rows, randomness.uniform(len(units)))
