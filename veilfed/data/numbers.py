"""What number a cell is.

A file that is accepted reads each record the same way whichever other records it holds. Other
rows can only lead to a refusal, never to another value.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from veilfed.data.cells import TRUTH_WORDS, is_missing
from veilfed.data.column import EITHER_WAY, USUAL_GAPS, Cells
from veilfed.data.table import Table
from veilfed.errors import VeilfedError
from veilfed.plan.task import Value, comparable

# In a column whose public range reaches further than this, 55% is 55 and not 0.55.
MOST_FRACTION = 10

# The first rows mostly show a column's decimal mark, which saves a pass over all.
_FIRST_ROWS = 200
_LIMIT = re.compile(r"^(?:[<>]=?|[≤≥])\s*|(?<=\d)\+$")
_CURRENCY = re.compile(r"^([+-]?)\s*[$€£¥]\s*|\s*[$€£¥]$")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_WITH_MARK = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[+-]?\d+)?"),
}
_MAX_NUMBER_LENGTH = 400
# Three decimals could be a group of thousands.
_BAREST = re.compile(r"-?[0-9]{1,30}(\.([0-9]{1,2}|[0-9]{4,30}))?")


def _bare(cell: str) -> str:
    """A cell without what only decorates a number."""
    if len(cell := cell.strip()) > _MAX_NUMBER_LENGTH:
        return cell
    text = unicodedata.normalize("NFKC", cell).strip().casefold().replace("\u2212", "-")
    text = _LIMIT.sub("", text).removesuffix("%").rstrip()
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    return _SPACED_THOUSANDS.sub("", _CURRENCY.sub(r"\1", text))


def _with_mark(text: str, mark: str) -> float | None:
    """The number that `text` is if `mark` is the decimal mark."""
    if len(text) > _MAX_NUMBER_LENGTH or not _WITH_MARK[mark].fullmatch(text):
        return None
    try:
        return float(text.replace("," if mark == "." else ".", "").replace(",", "."))
    except ValueError:
        return None


def readings(cell: str) -> dict[str, float]:
    """The cell's number under each decimal mark that makes it one; NaN if it is missing."""
    if is_missing(cell):
        return dict.fromkeys(".,", math.nan)
    text = _bare(cell)
    if text in TRUTH_WORDS:
        return dict.fromkeys(".,", TRUTH_WORDS[text])
    if text.lstrip("+-") in ("inf", "infinity"):
        return dict.fromkeys(".,", -math.inf if text.startswith("-") else math.inf)
    return {mark: value for mark in ".," if (value := _with_mark(text, mark)) is not None}


def is_limit(cell: str) -> bool:
    """Such as <0.01 or 90+, for a value past what is measured."""
    return bool(_LIMIT.search(cell.strip()))


def is_percentage(cell: str) -> bool:
    return cell.rstrip().endswith(("%", "\uff05"))


def marks_in(cells: Cells) -> set[str]:
    """The decimal marks that some cell cannot be read without."""

    def shown(texts: Sequence[str]) -> set[str]:
        return {mark for found in map(readings, texts) if len(found) == 1 for mark in found}

    if cells.is_stored_numbers or not (cells.holds(".") or cells.holds(",")):
        return set()
    first = shown(cells.head(_FIRST_ROWS))
    if len(first) == 1 and cells.plain_numbers(min(first), USUAL_GAPS) is not None:
        return first
    return shown(cells.distinct[0])


class NumberReader:
    """Reads a table's numeric columns. `marks` has each one's own decimal mark, where it is stated.

    The others together show the file's mark, which matters only for cells such as 1,234 and 1.234.
    All other cells speak for themselves.
    """

    def __init__(self, table: Table, marks: Mapping[str, str | None]) -> None:
        self.table, self.counts = table, Counter[str]()
        mapped = {name: column.decimal for name, column in table.mapped.items() if column.decimal}
        self._own = {name: mapped.get(name, mark) for name, mark in marks.items()}
        self._plain: dict[str, np.ndarray | None] = {}

    def read(
        self, name: str, missing: Sequence[Value] = (), limits: Sequence[float] = ()
    ) -> np.ndarray:
        """As float64, with NaN where a value is missing. `limits` are its range or thresholds."""
        unit = self.table.mapped.get(name)
        # A code that is a number is compared with the cell's number, and never with its text.
        keys = (
            code if not isinstance(code, str) else comparable(code)
            for code in [*missing, *(unit.missing if unit else ())]
        )
        numbered = [float(key) for key in keys if not isinstance(key, str)]
        words = [
            code for code in missing if isinstance(code, str) and isinstance(comparable(code), str)
        ]
        whole = max(map(abs, limits), default=0) > MOST_FRACTION
        values = self._values(name, words, 1 if whole else 100)
        if numbered:
            values = np.where(np.isin(values, numbered), np.nan, values)
        if unit and (unit.scale, unit.offset) != (1, 0):
            with np.errstate(over="ignore"):
                values = values * unit.scale + unit.offset
        return values

    def _values(self, name: str, words: Sequence[str], per_cent: float) -> np.ndarray:
        cells = self.table.columns[name]
        if (values := self._read_quickly(name, cells, words)) is not None:
            return values
        return self._read_each(name, cells, set(map(comparable, words)), per_cent)

    def where_numbers(self, name: str) -> np.ndarray:
        """Of any column, with NaN for a cell that is no number. 55% is 55."""
        cells = self.table.columns[name]
        if cells.is_stored_numbers:
            return self._values(name, (), 1)
        # Never the quick way, which one cell of text would rule out for all the others.
        return self._read_each(name, cells, set(), 1, {".": math.nan})

    def own_mark(self, name: str) -> str | None:
        return self._own.get(name)

    def _stated(self, name: str) -> str | None:
        return self._own.get(name) or self.table.decimal

    def _marks(self, name: str) -> set[str]:
        """The stated mark, and those that the cells show."""
        if own := self._own.get(name):
            return {own} | marks_in(self.table.columns[name])
        return self._shared_marks

    @cached_property
    def _shared_marks(self) -> set[str]:
        sharing = (self.table.columns[name] for name, own in self._own.items() if not own)
        return set(self.table.decimal or "").union(*map(marks_in, sharing))

    @cached_property
    def _has_commas(self) -> bool:
        sharing = (name for name, own in self._own.items() if not own)
        return any(self._with_points(name) is None and self._has_comma(name) for name in sharing)

    def _has_comma(self, name: str) -> bool:
        return self.table.columns[name].holds(",")

    def _with_points(self, name: str) -> np.ndarray | None:
        if name not in self._plain:
            self._plain[name] = self.table.columns[name].plain_numbers(".", USUAL_GAPS)
        return self._plain[name]

    def _read_quickly(self, name: str, cells: Cells, words: Sequence[str]) -> np.ndarray | None:
        """For a column of bare numbers and gaps, where the mark is in no doubt."""
        if cells.is_stored_numbers:
            return self._with_points(name)
        # This way would take a code such as "inf" for its number, until one cell rules it out.
        if any(readings(word) and not is_missing(word) for word in words):
            return None
        stated, gaps = self._stated(name), (*USUAL_GAPS, *words)
        points = cells.plain_numbers(".", gaps) if words else self._with_points(name)
        if points is None:
            return cells.plain_numbers(",", gaps) if self._marks(name) == {","} else None
        commas = stated == "," or (not self._own.get(name) and self._has_commas)
        in_doubt = (commas and self._marks(name) != {"."}) or (not stated and _may_group(cells))
        return None if in_doubt and cells.holds(".") else points

    def _read_each(
        self,
        name: str,
        cells: Cells,
        codes: set[str | float],
        per_cent: float,
        otherwise: Mapping[str, float] | None = None,
    ) -> np.ndarray:
        different, rows = cells.distinct
        grouped = not self._stated(name) and _may_group(cells)
        values, counts, marks = np.empty(len(different)), np.bincount(rows), None
        for at, cell in enumerate(different):
            if not codes and _BAREST.fullmatch(cell):
                values[at] = float(cell)
                continue
            found = dict.fromkeys(".", math.nan) if comparable(cell) in codes else readings(cell)
            try:
                if len(found) == 2 and (either := EITHER_WAY.fullmatch(_bare(cell))):
                    marks = self._marks(name) if marks is None else marks
                    values[at] = _settled(found, either[1], marks, self._stated(name), grouped)
                else:
                    values[at] = _only_reading(found or otherwise or {})
            except ValueError as error:
                place = self.table.describe(name, int(np.argmax(rows == at)))
                raise VeilfedError(f"{place} {error}") from None
            if is_limit(cell):
                self.counts[f"past a limit in {name!r} (taken as the limit)"] += int(counts[at])
            if is_percentage(cell):
                values[at] /= per_cent
                self.counts[f"with % in {name!r} (55% is {55 / per_cent:g})"] += int(counts[at])
        return values[rows]


def _only_reading(found: Mapping[str, float]) -> float:
    if not found:
        raise ValueError(
            "is not a number. Correct it or, if it stands for a missing value, list it in "
            "that column's missing = [...]."
        )
    return next(iter(found.values()))


def _settled(
    found: Mapping[str, float], used: str, marks: set[str], stated: str | None, grouped: bool
) -> float:
    """For a cell that is a number under either mark, and has the mark `used`."""
    # Without the plan's word, 1.234 is never 1234: alone in a file it would have been 1.234.
    if len(marks) == 1 and (stated or used == "," or "." in marks):
        return found[min(marks)]
    if used == "." and not marks and not grouped:
        return found["."]
    remedy = 'Set task.decimal to "." or ",".'
    if len(marks) == 2:
        remedy = "The file uses both marks, whatever task.decimal says: set this column's decimal."
    raise ValueError(f"could be {found['.']:g} or {found[',']:g}. {remedy}")


def _may_group(cells: Cells) -> bool:
    """Whether a column looks like 87, 950, 1.787: whole numbers, with points between thousands."""

    def all_shaped(texts: Sequence[str]) -> bool:
        return all(EITHER_WAY.fullmatch(_bare(text)) for text in texts if "." in text)

    if not all_shaped(cells.head(_FIRST_ROWS)) or not cells.holds("."):
        return False
    others = cells.take(np.flatnonzero(~cells.holding("."))).distinct[0]
    return not all(map(is_missing, others)) and all_shaped(cells.distinct[0])
