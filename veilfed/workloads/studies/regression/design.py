"""A formula's terms as the columns of a design matrix. Levels come from the plan."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations, product

import numpy as np

from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.formula import Factor, Term
from veilfed.workloads.studies.built_in import BuiltInStudy
from veilfed.workloads.studies.columns import Categories
from veilfed.workloads.studies.regression.scales import ColumnScale, Variable, mean_and_deviation

MAX_COLUMNS, MAX_JOINED = 100, 6
# The logarithm of a column whose range reaches 0 is looked for down to this share of its top.
LEAST_SHARE = 1e-7

# One variable's position, and the level that a column marks, or None for its number.
Part = tuple[int, int | None]


def number_variable(study: BuiltInStudy, factor: Factor, key: str) -> Variable:
    column = study.column(factor.column, key)
    if factor.function != "C" and isinstance(column, Categories) and column.is_numeric:
        low, high = min(map(float, column.values)), max(map(float, column.values))
    else:
        column = study.number(factor.column, key)
        low, high = column.low, column.high
    if factor.function != "log":
        return Variable(factor.name, column.numbers, low, high if high > low else low + 1)
    if high <= 0:
        raise VeilfedError(f"{key} has {factor.name}, but no value of that column is above 0.")

    def logarithm(records: Records) -> np.ndarray:
        values = column.numbers(records)
        return np.log(np.where(values > 0, values, np.nan))

    least = low if low > 0 else LEAST_SHARE * high
    return Variable(factor.name, logarithm, math.log(least), math.log(high))


def input_variable(study: BuiltInStudy, factor: Factor) -> Variable:
    key = "study.formula"
    has_levels = isinstance(study.column(factor.column, key), Categories)
    if factor.function == "log" or not (has_levels or factor.function == "C"):
        return number_variable(study, factor, key)
    column = study.category(factor.column, key)
    if len(column.values) < 2:
        raise VeilfedError(f"{key} names {factor.column!r}, which needs at least two categories.")
    positions = np.append(np.arange(len(column.values)), np.nan)
    levels = [str(value) for value in column.values]
    return Variable(factor.name, lambda records: positions[column.read(records)], levels=levels)


class Design:
    """The first level of a category is its reference. Values have a line for each variable."""

    def __init__(self, study: BuiltInStudy, terms: Sequence[Term], sites: Sequence[str]) -> None:
        factors = list(dict.fromkeys(factor for term in terms for factor in term))
        self.variables = [input_variable(study, factor) for factor in factors]
        self.names: list[str] = []
        self.parts: list[tuple[Part, ...]] = []
        present = {frozenset(), *(frozenset(map(factors.index, term)) for term in terms)}
        for term in terms:
            self._add([factors.index(factor) for factor in term], present)
        self.own_terms = len(self.names)
        self.sites, self._site_sizes = sites, np.array([study.sizes[name] for name in sites])
        self.names += [f"site[{name}]" for name in sites[1:]]
        self.parts += [((len(factors), level),) for level in range(1, len(sites))]
        self._check_size(len(self.names))
        self.is_indicator = np.array(
            [all(level is not None for _, level in parts) for parts in self.parts], bool
        )

    @property
    def stands_alone(self) -> np.ndarray:
        """The indicators that are part of no other column, so that each is one group's effect."""
        sets = [set(parts) for parts in self.parts]
        return self.is_indicator & np.array([not any(one < o for o in sets) for one in sets], bool)

    def matrix(self, values: np.ndarray, site: int) -> np.ndarray:
        """With a line for each column."""
        lines = [*values[: len(self.variables)], np.float64(site)]
        matrix = np.empty((len(self.parts), values.shape[1]))
        for column, parts in zip(matrix, self.parts, strict=True):
            each = [lines[at] if level is None else lines[at] == level for at, level in parts]
            column[:] = reduce(np.multiply, each)
        return matrix

    def moments(self, scales: Sequence[ColumnScale]) -> tuple[np.ndarray, np.ndarray]:
        """The columns' means, and a root of their covariance, were the parts independent.

        A product is the sum of its centred parts' products, so the root also holds how an
        interaction follows its main effects.
        """
        of = self._part_moments(scales)
        means = np.array([math.prod(of[part][0] for part in parts) for parts in self.parts])
        loadings: dict[frozenset[Part], np.ndarray] = {}
        for column, parts in enumerate(self.parts):
            for count in range(1, len(parts) + 1):
                for varying in combinations(parts, count):
                    line = loadings.setdefault(frozenset(varying), np.zeros(len(means)))
                    line[column] = math.prod(of[part][part in varying] for part in parts)
        return means, np.array(list(loadings.values())).reshape(len(loadings), len(means)).T

    def _part_moments(self, scales: Sequence[ColumnScale]) -> dict[Part, tuple[float, float]]:
        """Each part's mean and deviation."""
        moments: dict[Part, tuple[float, float]] = {}
        shares = {len(self.variables): self._site_sizes / max(self._site_sizes.sum(), 1)}
        for at, (variable, scale) in enumerate(zip(self.variables, scales, strict=True)):
            if variable.levels:
                shares[at] = scale.shares
            else:
                moments[at, None] = mean_and_deviation(variable, scale)
        for at, each in shares.items():
            moments |= {(at, n): (p, math.sqrt(p * (1 - p))) for n, p in enumerate(each.tolist())}
        return moments

    def _add(self, term: list[int], present: set[frozenset[int]]) -> None:
        """As in R, a category keeps its first level in a term that lacks the effect without it."""
        choices, whole = [], []
        for at in term:
            name, levels = self.variables[at].name, self.variables[at].levels
            choice: list[tuple[str, Part]] = [(name, (at, None))]
            if levels and frozenset(term) - {at} in present:
                choice = [(f"{name}[T.{value}]", (at, n)) for n, value in enumerate(levels) if n]
            elif levels:
                choice = [(f"{name}[{value}]", (at, n)) for n, value in enumerate(levels)]
                whole.append(name)
            choices.append(choice)
        if len(whole) > 1 or len(term) > MAX_JOINED:
            names = [self.variables[at].name for at in term]
            remedy = f"Write {' * '.join(names)}" if whole[1:] else f"Join at most {MAX_JOINED}"
            raise VeilfedError(f"study.formula cannot have {':'.join(names)} as it is. {remedy}.")
        self._check_size(len(self.names) + math.prod(map(len, choices)))
        for chosen in product(*choices):
            self.names.append(":".join(name for name, _ in chosen))
            self.parts.append(tuple(part for _, part in chosen))

    @staticmethod
    def _check_size(columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise VeilfedError(
                f"This regression has {columns:,} columns or more, and the limit is {MAX_COLUMNS}. "
                "Each category and site counts. Merge some categories, or drop some terms."
            )
