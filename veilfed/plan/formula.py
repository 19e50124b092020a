"""A regression's formula, such as `died ~ age * sex + log(dose)`. It is parsed, never evaluated."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

MAX_LENGTH = 10_000
MAX_TERMS = 100
MAX_NESTING = 10

_TOKEN = re.compile(r"`[^`]+`|[\w.]+|\S")
_FUNCTIONS = ("log", "C")
_HELP = (
    "A formula has columns joined by +, a:b for an interaction, a*b for a + b + a:b, brackets, "
    "log(a) and C(a). Put a name with other signs in `backticks`"
)


@dataclass(frozen=True)
class Factor:
    """A column, or its logarithm. `C(column)` insists on categories."""

    column: str
    function: str = ""

    @property
    def name(self) -> str:
        return f"{self.function}({self.column})" if self.function else self.column


Term = tuple[Factor, ...]


@dataclass(frozen=True)
class Formula:
    """Main effects come first in `terms`. The intercept is always there, and is not listed."""

    outcome: Factor | None
    terms: tuple[Term, ...]


@lru_cache(maxsize=16)
def parse_formula(text: str) -> Formula:
    parser = _Parser(text)
    outcome = parser.factor() if "~" in parser.tokens[1:] else None
    if outcome and not parser.take("~"):
        raise parser.unexpected()
    parser.take("~")
    terms = parser.sum(0)
    parser.finish()
    if outcome and any(outcome.column == factor.column for term in terms for factor in term):
        raise ValueError(f"{outcome.column!r} is on both sides of ~")
    return Formula(outcome, tuple(sorted(filter(None, terms), key=len)))


def parse_factor(text: str) -> Factor:
    """A column's name as it is written, or log(NAME)."""
    if not text.lstrip().startswith("log("):
        return Factor(text)
    parser = _Parser(text)
    factor = parser.factor()
    parser.finish()
    return factor


class _Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"a formula has at most {MAX_LENGTH:,} characters")
        self.tokens: list[str] = _TOKEN.findall(text)

    def take(self, token: str) -> bool:
        found = self.tokens[:1] == [token]
        del self.tokens[:found]
        return found

    def unexpected(self) -> ValueError:
        if self.tokens[:1] in (["-"], ["0"]):
            return ValueError("a formula cannot remove a term or the intercept")
        found = f"has {self.tokens[0]!r:.40} out of place" if self.tokens else "ends too soon"
        return ValueError(f"it {found}. {_HELP}")

    def finish(self) -> None:
        if self.tokens:
            raise self.unexpected()

    def sum(self, depth: int) -> list[Term]:
        terms = self.crossing(depth)
        while self.take("+"):
            terms = _distinct(terms + self.crossing(depth))
        return terms

    def crossing(self, depth: int) -> list[Term]:
        terms = self.interaction(depth)
        while self.take("*"):
            others = self.interaction(depth)
            terms = _distinct(terms + others + _products(terms, others))
        return terms

    def interaction(self, depth: int) -> list[Term]:
        terms = self.atom(depth)
        while self.take(":"):
            terms = _distinct(_products(terms, self.atom(depth)))
        return terms

    def atom(self, depth: int) -> list[Term]:
        if self.take("1"):
            return [()]
        if not self.take("("):
            return [(self.factor(),)]
        if depth == MAX_NESTING:
            raise ValueError(f"a formula's brackets are at most {MAX_NESTING} deep")
        terms = self.sum(depth + 1)
        if not self.take(")"):
            raise self.unexpected()
        return terms

    def factor(self) -> Factor:
        name = self.name()
        if not self.take("("):
            return Factor(name)
        if name == "Surv":
            raise ValueError(
                'it has no Surv(). Give cox the inputs alone, as in "age + sex", and name the '
                "outcome's columns as time and event"
            )
        if name not in _FUNCTIONS:
            raise ValueError(f"it calls {name!r:.40}, which is unknown. {_HELP}")
        column = self.name()
        if not self.take(")"):
            raise self.unexpected()
        return Factor(column, name)

    def name(self) -> str:
        if not self.tokens or not re.fullmatch(r"`[^`]+`|(?!0$)[\w.]+", self.tokens[0]):
            raise self.unexpected()
        return self.tokens.pop(0).strip("`")


def _products(first: list[Term], second: list[Term]) -> list[Term]:
    return [tuple(dict.fromkeys(one + other)) for one, other in product(first, second)]


def _distinct(terms: list[Term]) -> list[Term]:
    found: dict[frozenset[Factor], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
    if len(found) > MAX_TERMS:
        raise ValueError(f"a formula has at most {MAX_TERMS} terms")
    return list(found.values())
