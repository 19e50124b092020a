"""What the studies that describe have in common: groups, counts and the checks on a query."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veilfed.errors import VeilfedError
from veilfed.text import listed
from veilfed.workloads.studies.built_in import BuiltInStudy
from veilfed.workloads.studies.columns import Categories
from veilfed.workloads.studies.descriptive import clustering
from veilfed.workloads.studies.intervals import Interval
from veilfed.workloads.studies.study import Query, Sum

MAX_GROUPS = 20
EVERYONE = "(all)"
TOO_FEW = (
    "The sums show too few records to stand clear of the noise. First check that the categories "
    "are spelt as in the data. Then it takes more records, a larger epsilon, or fewer columns and "
    "groups."
)


class CountingStudy(BuiltInStudy, ABC):
    """Early queries choose the bins, one named "counts" fills them, and persons need one more."""

    @abstractmethod
    def query(self, name: str, parameters: np.ndarray, share: float) -> Query:
        """Its size and bound follow from the name and the parameters. This raises for others."""

    @abstractmethod
    def report(self, counts: Sum, sums: Sequence[Sum]) -> Mapping[str, Any]:
        """The result, from the sum of the counts and all the sums."""

    def asks(self, query: Query) -> bool:
        try:
            own = self.query(query.name, query.parameters, query.share)
        except (ValueError, LookupError, TypeError, VeilfedError):
            return False
        alike = own.size == query.size and math.isclose(own.bound, query.bound)
        return alike and super().asks(query)

    def result(self, sums: Sequence[Sum]) -> Mapping[str, Any]:
        """Every figure comes from the one sum of counts, so sites may come and go around it."""
        counts = next(each for each in sums if each.query.name == "counts")
        found = dict(self.report(counts, sums))
        if absent := [site for site in self.sizes if site not in counts.sites]:
            found["notes"] = [*found["notes"], f"Left out, as they took no part: {listed(absent)}."]
        return found

    @property
    def per_person(self) -> bool:
        return self.plan.unit == "person"

    def share_for_counts(self, sums: Sequence[Sum]) -> float:
        return 1 - sum(each.query.share for each in sums) - clustering.SHARE * self.per_person

    def groups(self, name: str | None, key: str, most: int = MAX_GROUPS) -> Categories:
        """With no name, one group of everyone."""
        if name is None:
            return Categories([EVERYONE], lambda records: np.zeros(len(records), np.int64))
        column = self.category(name, key)
        if len(column.values) > most:
            raise VeilfedError(
                f"{key} names {name!r}, which has {len(column.values):,} categories. The limit "
                f"is {most}: join some, or leave that column out."
            )
        return column

    def whole(self, counts: np.ndarray, noise: float) -> np.ndarray:
        """Exact counts of records, freed of the rounding to a fixed-point grid."""
        return counts if noise or self.per_person else np.rint(counts)


def figures(interval: Interval | None, scale: float = 1.0, key: str = "estimate") -> dict[str, Any]:
    if interval is None:
        return dict.fromkeys((key, "low", "high"))
    low, high = scale * interval["low"], scale * interval["high"]
    return {key: scale * interval["value"], "low": low, "high": high}
