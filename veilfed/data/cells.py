"""What a cell means: a number, one of the plan's values, or nothing.

A file that is accepted reads each record the same way whichever other records it holds. Other
rows can only lead to a refusal, never to another value.
"""

import math
import re
from collections.abc import Sequence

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
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_WITH_MARK = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[+-]?\d+)?"),
}
_MAX_NUMBER_LENGTH = 400


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING_WORDS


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
    text = cell.strip().casefold().replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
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
    """Reads a table's numeric columns, which together show the file's decimal mark."""

    def __init__(self, table: Table, names: Sequence[str], decimal: str | None) -> None:
        self.table = table
        self.stated = None if table.typed else decimal
        self.marks = set(self.stated or "")
        commas = any((np.strings.find(table.columns[name], ",") >= 0).any() for name in names)
        self.points_only = not commas and self.stated != ","
        if not self.points_only:
            for name in names:
                for marks in map(readings, set(table.columns[name].tolist())):
                    self.marks.update(marks if len(marks) == 1 else ())

    def read(self, name: str, missing: Sequence[Value] = ()) -> np.ndarray:
        """The column as float64, with NaN where a value is missing."""
        cells = self.table.columns[name]
        codes = {comparable(value) for value in missing}
        values = self._read_plain(cells) if self.points_only else None
        if values is None:
            different, rows = distinct(cells)
            values = np.empty(len(different))
            for at, cell in enumerate(different):
                try:
                    skipped = codes and comparable(cell) in codes
                    values[at] = math.nan if skipped else self._read_cell(cell)
                except ValueError as error:
                    place = self.table.describe(name, int(np.argmax(rows == at)))
                    raise VeilfedError(f"{place} {error}") from None
            values = values[rows]
        values[np.isin(values, [code for code in codes if isinstance(code, float)])] = np.nan
        return values

    @staticmethod
    def _read_plain(cells: np.ndarray) -> np.ndarray | None:
        """The quick way, for a column of ordinary numbers and gaps."""
        # Python's own number syntax allows 1_000, which the careful way refuses.
        if (np.strings.find(cells, "_") >= 0).any():
            return None
        gaps = (cells == "") | (cells == "?") | (cells == "NA")
        values = np.full(len(cells), np.nan)
        try:
            with np.errstate(over="ignore"):
                values[~gaps] = cells[~gaps].astype(np.float64)
        except ValueError:
            return None
        return values

    def _read_cell(self, cell: str) -> float:
        found = readings(cell)
        if not found:
            raise ValueError(
                "is not a number. Correct it or, if it stands for a missing value, list it in "
                "that column's missing = [...]."
            )
        either = _EITHER_WAY.fullmatch(_bare(cell)) if len(found) == 2 else None
        if either is None:
            return next(iter(found.values()))
        if either[1] == "." and (self.table.typed or "," not in self.marks):
            return found["."]
        # Without the plan's word, 1.234 is never 1234: alone in a file it would have been 1.234.
        if len(self.marks) == 1 and (either[1] == "," or self.stated):
            return found[next(iter(self.marks))]
        remedy = 'Set task.decimal to "." or ",".'
        if len(self.marks) == 2:
            remedy = "Use one decimal mark in the file, the one in task.decimal if that is set."
        raise ValueError(f"could be {found['.']:g} or {found[',']:g}. {remedy}")
