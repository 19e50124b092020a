"""A study's `where`: a small filter over one record. It is parsed here, and never run as code."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from veilfed.plan.task import Value

MAX_LENGTH = 2000
MAX_NESTING = 16

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?![\w.]))"""
    r"""|(?P<word>[^\W\d][\w.]*)|`(?P<column>[^`]+)`|(?P<text>'[^']*'|"[^"]*")"""
    r"""|(?P<sign><=|>=|==|!=|&&|\|\||[<>=&|!~()\[\],])|(?P<other>\S))"""
)
_SPELLINGS = {"&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "~": "not", "=": "=="}
_KEYWORDS = ("and", "or", "not", "in", "is")
_TRUTH = {"true": True, "false": False}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class ColumnName:
    name: str


@dataclass(frozen=True)
class ColumnTest:
    """`operator` is a comparison with one other, "in" with any number, or "missing" with none."""

    column: str
    operator: str
    others: tuple[Value | ColumnName, ...] = ()


@dataclass(frozen=True)
class Connective:
    """`operator` is "and", "or" or, with one part, "not"."""

    operator: str
    parts: tuple["Condition", ...]


Condition = ColumnTest | Connective


def parse_where(text: str) -> Condition:
    """Raises ValueError, with what was expected and where."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is over the limit of {MAX_LENGTH:,} characters")
    parser = _Parser(text)
    condition = parser.either(depth=0)
    parser.expect("end", "'and', 'or' or the end")
    return condition


def check_where(text: str) -> str:
    parse_where(text)
    return text


def columns_in(condition: Condition) -> list[str]:
    if isinstance(condition, Connective):
        return [name for part in condition.parts for name in columns_in(part)]
    return [condition.column, *(o.name for o in condition.others if isinstance(o, ColumnName))]


class _Token(NamedTuple):
    kind: str  # a sign, a keyword, "column", "value", "other" or "end"
    value: Value
    start: int


def _token(found: re.Match[str]) -> _Token:
    kind = found.lastgroup or "other"
    text, start = found[kind], found.start(kind)
    if kind == "number" and math.isfinite(float(text)):
        return _Token("value", int(text) if text.lstrip("+-").isdigit() else float(text), start)
    if kind == "text":
        return _Token("value", text[1:-1], start)
    if kind == "word" and text.lower() in _TRUTH:
        return _Token("value", _TRUTH[text.lower()], start)
    if kind == "sign" or (kind == "word" and text.lower() in _KEYWORDS):
        return _Token(_SPELLINGS.get(text, text.lower()), text, start)
    return _Token("column" if kind in ("word", "column") else "other", text, start)


class _Parser:
    """Recursive descent. `or` binds loosest, then `and`, then `not`, then the comparisons."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [*map(_token, _TOKEN.finditer(text.rstrip())), _Token("end", "", len(text))]
        self._at = 0

    def either(self, depth: int) -> Condition:
        parts = [self._both(depth)]
        while self._take("or"):
            parts.append(self._both(depth))
        return parts[0] if len(parts) == 1 else Connective("or", tuple(parts))

    def expect(self, kind: str, wanted: str) -> _Token:
        return self._take(kind) or self._fail(wanted)

    def _both(self, depth: int) -> Condition:
        parts = [self._single(depth)]
        while self._take("and"):
            parts.append(self._single(depth))
        return parts[0] if len(parts) == 1 else Connective("and", tuple(parts))

    def _single(self, depth: int) -> Condition:
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if self._take("not"):
            return Connective("not", (self._single(depth + 1),))
        if self._take("("):
            inner = self.either(depth + 1)
            self.expect(")", "')'")
            return inner
        left = self._operand()
        if isinstance(left, ColumnName) and self._next.kind in ("is", "in", "not"):
            return self._membership(left.name)
        return self._comparisons(left)

    def _membership(self, column: str) -> Condition:
        asks_missing, negated = self._take("is"), self._take("not")
        if asks_missing:
            if str(self._next.value).lower() != "missing":
                self._fail("'missing'")
            self._at += 1
            test = ColumnTest(column, "missing")
        else:
            self.expect("in", "'in'")
            test = ColumnTest(column, "in", self._values())
        return Connective("not", (test,)) if negated else test

    def _values(self) -> tuple[Value, ...]:
        closing = ")" if self._take("(") else "]"
        if closing == "]":
            self.expect("[", "a list, such as [1, 2]")
        values = [self.expect("value", "a number, or text in quotes").value]
        while self._take(","):
            values.append(self.expect("value", "a number, or text in quotes").value)
        self.expect(closing, f"',' or {closing!r}")
        return tuple(values)

    def _comparisons(self, left: Value | ColumnName) -> Condition:
        """One, or a chain such as 18 <= age < 65."""
        tests = []
        while sign := self._take(*_MIRRORED):
            right = self._operand()
            if isinstance(left, ColumnName):
                tests.append(ColumnTest(left.name, sign.kind, (right,)))
            elif isinstance(right, ColumnName):
                tests.append(ColumnTest(right.name, _MIRRORED[sign.kind], (left,)))
            else:
                raise ValueError(
                    "it compares two values. A column's name goes without quotes, or in `backticks`"
                )
            left = right
        if not tests:
            self._fail("a comparison (==, !=, <, <=, >, >=), 'in' or 'is missing'")
        return tests[0] if len(tests) == 1 else Connective("and", tuple(tests))

    def _operand(self) -> Value | ColumnName:
        if column := self._take("column"):
            return ColumnName(str(column.value))
        return self.expect("value", "a column, a number, or text in quotes").value

    @property
    def _next(self) -> _Token:
        return self._tokens[self._at]

    def _take(self, *kinds: str) -> _Token | None:
        if (token := self._next).kind not in kinds:
            return None
        self._at += 1
        return token

    def _fail(self, wanted: str) -> NoReturn:
        rest = self._text[self._next.start :][:30]
        place = f"at {rest!r}" if rest else "at its end"
        raise ValueError(f"expected {wanted} {place}")
