"""The interface of a study: a sequence of queries, each chosen from the sums before it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dp.queries import RowVectors
from veilfed.data.records import Records
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.columns import readable_columns
from veilfed.workloads.studies.selection import selector

MAX_SIZE = 2**20
MIN_SHARE = 1e-4

OnFailure = Callable[[Exception], None]


@dataclass(frozen=True, eq=False)
class Query:
    """Each row gives `size` numbers, and is scaled down if their length is over `bound`.

    `share` is the part of the budget that it takes. `name` and `parameters` are for `contribution`.
    """

    size: int
    bound: float
    share: float = 1.0
    name: str = ""
    parameters: Any = ()

    def __post_init__(self) -> None:
        limits = {"size": (1, MAX_SIZE), "bound": (1e-100, 1e100), "share": (MIN_SHARE, 1)}
        for key, (least, most) in limits.items():
            if not least <= (value := getattr(self, key)) <= most:
                raise ValueError(f"a query's {key} must be from {least:,} to {most:,}, not {value}")
        if self.size != int(self.size) or len(self.name.encode()) > 100:
            raise ValueError("a query's size is a whole number, and its name has up to 100 bytes")
        parameters = np.array(self.parameters, np.float64, order="C")
        if parameters.size > MAX_SIZE or not np.isfinite(parameters).all():
            raise ValueError(f"a query's parameters are at most {MAX_SIZE:,} finite numbers")
        parameters.flags.writeable = False  # or one row could change what the next is asked
        object.__setattr__(self, "size", int(self.size))
        object.__setattr__(self, "parameters", parameters)


@dataclass(frozen=True, eq=False)
class Sum:
    """A query's answer from these `sites`. Each value has Gaussian noise of deviation `noise`."""

    query: Query
    values: np.ndarray
    noise: float
    sites: tuple[str, ...]

    @property
    def unit_noise(self) -> float:
        """What a query with a bound of 1 and the whole budget would have."""
        return self.noise * math.sqrt(self.query.share) / self.query.bound


class Study:
    """Override `ask`, `contribution` and `result`. Keep nothing on the object between calls."""

    notes: Sequence[str] = ()
    # The declared sizes by name, in the roster's order, and the place among them of the site whose
    # rows this object reads. A study of your own has them once it is made.
    sizes: Mapping[str, int] = MappingProxyType({})
    site: int = 0

    def __init__(self, plan: Plan) -> None:
        self.plan, self.options = plan, plan.own_study.options if plan.own_study else {}

    def ask(self, sums: Sequence[Sum]) -> Query | None:
        """The query that follows these sums, or None at the end. The shares add up to at most 1."""
        raise NotImplementedError("a study needs a method `ask`")

    def contribution(self, query: Query, row: Mapping[str, Any]) -> ArrayLike | None:
        """One row's vector, or None to leave it out. A missing value in the row is None."""
        raise NotImplementedError("a study needs a method `contribution`")

    def result(self, sums: Sequence[Sum]) -> Mapping[str, Any]:
        """What the study has found, in values that JSON can hold."""
        raise NotImplementedError("a study needs a method `result`")

    # The built-in studies override the rest.

    def asks(self, query: Query) -> bool:
        """Whether a site may answer this. It must not depend on the site's records."""
        return True

    def selects(self, records: Records) -> np.ndarray:
        """A flag for each row that the study reads. A person's weight is spread over those."""
        where = self.plan.study.where if self.plan.study else None
        return selector(where, readable_columns(self.plan.task))(records)

    def features(self, deployed: bool, module: Any) -> Callable[[Records], Records] | None:
        """What turns each row into the inputs of `contributions`, once."""
        return None

    def width(self, query: Query) -> int:
        """How many amounts `contributions` gives for a row."""
        return query.size

    def contributions(self, query: Query, records: Records, on_failure: OnFailure) -> RowVectors:
        columns = readable_columns(self.plan.task)
        values = [column.values_in(records) for column in columns.values()]
        amounts, nothing = np.zeros((len(records), query.size)), [0.0] * query.size
        for at, row in enumerate(zip(*values, strict=True)):
            try:
                own = self.contribution(query, dict(zip(columns, row, strict=True)))
                # A row that is left out takes as long as the others.
                amounts[at] = _checked(nothing if own is None else own, query.size)
            except Exception as error:  # to stop would tell the others of this row
                on_failure(error)
        return RowVectors(amounts)


def _checked(contribution: ArrayLike, size: int) -> np.ndarray:
    vector = np.asarray(contribution, np.float64).ravel()
    if vector.size != size:
        raise ValueError(
            f"the query's size is {size}, but `contribution` gave {vector.size} values"
        )
    if not math.isfinite(vector @ vector):
        raise ValueError("`contribution` gave a value that is None or not finite")
    return vector
