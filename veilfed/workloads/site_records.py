"""A site's records as every workload holds them: each person's rows bounded, and all work timed."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dp.randomness import Randomness
from veilfed.agreement.terms import RunTerms
from veilfed.data.records import Records
from veilfed.models.feature_cache import FeatureCache
from veilfed.workloads.pacing import MadeUp, Unpaced

# Once a run has filled the cache, a site allows time for this share of its records to be new.
NEW_SHARE = 0.1
# Looking for a record's features, storing them and deleting another's take as long as so many.
LOOKUPS_A_RECORD = 3
COSTLY_TIMED_ROWS = 128


class SiteRecords:
    """`prepare`, if given, turns each row into fixed features. `example` holds made-up rows.

    With a `cache`, `prepare` takes that too.
    """

    def __init__(
        self,
        terms: RunTerms,
        site: str,
        records: Records,
        example: Records,
        prepare: Callable[..., Records] | None,
        coins: Randomness,
        fresh: Randomness,
        pacer: Unpaced,
        cache: FeatureCache | None = None,
    ) -> None:
        self.pacer, self._fresh, self._most_rows = pacer, fresh, terms.plan.most_rows
        self.declared = terms.sizes[site]
        self._most_held = 2 * self.declared * max(self._most_rows or 1, terms.plan.task.most_slices)
        self._made_up, seconds = MadeUp(example, self._most_rows), 0.0
        if prepare:
            if cache:
                seconds = self._allowance_with(cache, prepare, example)
            else:
                seconds = self.allowance("features", prepare, self.declared)
            self._made_up = MadeUp(prepare(example), self._most_rows)
            prepare = partial(prepare, cache=cache) if cache else prepare
        with pacer.working(seconds):
            if prepare and self._most_rows:
                records = self._select(records, np.arange(records.units), coins.derive("rows"))
            self._records = prepare(records) if prepare else records
            if cache:
                cache.mark_warm()
            held_out = coins.uniform(self._records.units) < terms.demand.validation_share
            self.train = np.flatnonzero(~held_out)
            self.scored = np.flatnonzero(held_out) if terms.demand.validation_share else self.train

    def select(self, units: np.ndarray) -> Records:
        return self._select(self._records, units, self._fresh)

    def allowance(self, key: Hashable, work: Callable[[Records], object], units: float) -> float:
        seconds = self.pacer.allowance(key, work, units, self._made_up)
        return seconds and seconds + self._made_up.reading_seconds(units, self._most_held)

    def timed(
        self, key: Hashable, work: Callable[[Records], object], units: float
    ) -> AbstractContextManager[None]:
        """Around `work` on a random number of units with this mean."""
        return self.pacer.working(self.allowance(key, work, units))

    def _allowance_with(
        self, cache: FeatureCache, prepare: Callable[..., Records], example: Records
    ) -> float:
        made_up, allowance = (
            MadeUp(example, self._most_rows, COSTLY_TIMED_ROWS),
            self.pacer.allowance,
        )
        if not (computing := allowance("features", prepare, self.declared, made_up)):
            return 0.0
        with TemporaryDirectory() as folder:
            looking_up = partial(prepare, cache=FeatureCache(Path(folder), "made-up", True))
            keeping = LOOKUPS_A_RECORD * allowance(
                "kept features", looking_up, self.declared, made_up
            )
        # Each run takes another choice of a person's rows, which the cache may all lack.
        return keeping + computing * (NEW_SHARE if cache.is_warm and not self._most_rows else 1)

    def _select(self, records: Records, units: np.ndarray, randomness: Randomness) -> Records:
        if self._most_rows is None:
            return records.select_units(units)
        return records.select_units(units, self._most_rows, randomness.uniform(len(units)))
