"""What a cell means: a number, one of the plan's values, or nothing.

A file that is accepted reads each record the same way whichever other records it holds. Other
rows can only lead to a refusal, never to another value.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from veilfed.data.table import Table, distinct
from veilfed.errors import VeilfedError
from veilfed.plan.task import Value, comparable

MISSING_WORDS = frozenset(
    {"", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "n.a.", "nan", "<na>", "null"}
    | {"none", "\\n", "#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#null!"}
)
TRUTH_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
MISSING, UNKNOWN = -1, -2

_CURRENCY = re.compile(r"^([+-]?)\s*[$€£¥]\s*|\s*[$€£¥]$")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_WITH_MARK = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[+-]?\d+)?"),
}
_MAX_NUMBER_LENGTH = 400
_FLOATS = (float, np.floating)
_EXACT_BELOW: dict[type, int] = {np.float16: 2**11, np.float32: 2**24}


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING_WORDS


def as_code(value: object, place: str) -> object:
    """A stored 7.0 is the code 7, since one gap or fraction turns a column's integers to floats."""
    if not isinstance(value, _FLOATS) or not value.is_integer():
        return value
    if abs(float(value)) >= _EXACT_BELOW.get(type(value), 2**53):
        raise VeilfedError(
            f"{place}: {value} is stored as a float, which loses the last digits of so long an id "
            "or code. Store these as text or as integers."
        )
    return int(value)


def positions(
    cells: np.ndarray, values: Sequence[Value], missing: Sequence[Value] = ()
) -> np.ndarray:
    """Each cell's position among `values`, or MISSING or UNKNOWN."""
    known: dict[str | float, int] = dict.fromkeys(MISSING_WORDS, MISSING)
    known |= {comparable(value): at for at, value in enumerate(values)}
    known |= {comparable(value): MISSING for value in missing}

    def position(cell: str) -> int:
        key = comparable(cell)
        if key in known or not isinstance(key, str):
            return known.get(key, UNKNOWN)
        # A numeric code may be saved as 1,0 or TRUE.
        return known.get(TRUTH_WORDS.get(key, comparable(key.replace(",", "."))), UNKNOWN)

    different, codes = distinct(cells)
    return np.array(list(map(position, different)), dtype=np.int64)[codes]


def _bare(cell: str) -> str:
    """A cell without what only decorates a number."""
    text = unicodedata.normalize("NFKC", cell).strip().casefold().replace("\u2212", "-")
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


class NumberReader:
    """Reads a table's numeric columns, which together show the file's decimal mark.

    The mark matters only for cells such as 1,234 and 1.234. All others speak for themselves.
    """

    def __init__(self, table: Table, names: Sequence[str], decimal: str | None) -> None:
        self.table, self.names, self.stated = table, names, decimal

    @cached_property
    def _marks(self) -> set[str]:
        """The plan's decimal mark, and those that some cell cannot be read without."""
        marks = set(self.stated or "")
        for name in self.names:
            for found in map(readings, set(self.table.columns[name].tolist())):
                marks.update(found if len(found) == 1 else ())
        return marks

    @cached_property
    def _has_commas(self) -> bool:
        columns = (self.table.columns[name] for name in self.names)
        return self.stated == "," or any(_holding(cells, ",").any() for cells in columns)

    def read(self, name: str, missing: Sequence[Value] = ()) -> np.ndarray:
        """The column as float64, with NaN where a value is missing."""
        cells = self.table.columns[name]
        codes = {comparable(value) for value in missing}
        grouped = self.stated is None and _points_may_group(cells)
        # The quick way would take a code such as "inf" for its number, until one cell rules it out.
        spelt = any(readings(c) and not is_missing(c) for c in codes if isinstance(c, str))
        values = None if grouped or spelt or self._has_commas else _read_plain(cells)
        if values is None:
            different, rows = distinct(cells)
            values = np.empty(len(different))
            for at, cell in enumerate(different):
                try:
                    skipped = codes and comparable(cell) in codes
                    values[at] = math.nan if skipped else self._read_cell(cell, grouped)
                except ValueError as error:
                    place = self.table.describe(name, int(np.argmax(rows == at)))
                    raise VeilfedError(f"{place} {error}") from None
            values = values[rows]
        values[np.isin(values, [code for code in codes if isinstance(code, float)])] = np.nan
        return values

    def _read_cell(self, cell: str, grouped: bool) -> float:
        found = readings(cell)
        if not found:
            raise ValueError(
                "is not a number. Correct it or, if it stands for a missing value, list it in "
                "that column's missing = [...]."
            )
        either = EITHER_WAY.fullmatch(_bare(cell)) if len(found) == 2 else None
        if either is None:
            return next(iter(found.values()))
        point = either[1] == "."
        # Without the plan's word, 1.234 is never 1234: alone in a file it would have been 1.234.
        if len(self._marks) == 1 and (self.stated or not point or "." in self._marks):
            return found[next(iter(self._marks))]
        if point and not self._marks and not grouped:
            return found["."]
        remedy = 'Set task.decimal to "." or ",".'
        if len(self._marks) == 2:
            remedy = "Use one decimal mark in the file, the one in task.decimal if that is set."
        raise ValueError(f"could be {found['.']:g} or {found[',']:g}. {remedy}")


def _holding(cells: np.ndarray, character: str) -> np.ndarray:
    return np.strings.find(cells, character) >= 0


def _points_may_group(cells: np.ndarray) -> bool:
    """Whether a column looks like 87, 950, 1.787: whole numbers, with points between thousands."""
    # Most columns of fractions show it at once, which saves a pass over them.
    if any("." in cell and not EITHER_WAY.fullmatch(_bare(cell)) for cell in cells[:20]):
        return False
    pointed = _holding(cells, ".")
    if not pointed.any() or pointed.all():
        return False
    shaped = (EITHER_WAY.fullmatch(_bare(cell)) for cell in cells[pointed])
    return all(shaped) and not all(map(is_missing, cells[~pointed]))


def _read_plain(cells: np.ndarray) -> np.ndarray | None:
    """The quick way, for a column of ordinary numbers and gaps."""
    # Python's own number syntax allows 1_000, which the careful way refuses.
    if _holding(cells, "_").any():
        return None
    gaps = (cells == "") | (cells == "?") | (cells == "NA")
    values = np.full(len(cells), np.nan)
    try:
        with np.errstate(over="ignore"):
            values[~gaps] = (cells[~gaps] if gaps.any() else cells).astype(np.float64)
    except ValueError:
        return None
    return values
