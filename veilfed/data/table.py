"""A table of cells, and how one is found among a file's rows."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from numpy.dtypes import StringDType

from veilfed.data.column import UNDECODED, Cells
from veilfed.data.limits import MAX_BARE_TITLES, MAX_CELLS, MAX_ROWS, MAX_TITLE_ROWS, check_limit
from veilfed.errors import VeilfedError
from veilfed.plan.mapping import MappedColumn

Row = tuple[int, list[str]]
"""A line number and that line's cells."""
Skipped = tuple[int, dict[str, str], str]
"""A line that has a record's width but was not read as one: its number, its cells, and why."""

NUMBER = re.compile(r"\s*[+-]?[\d.,]*\d\s*")
IN_QUOTES = "lies in a quoted cell"
NOT_DECODED = (
    "has bytes that are not text in its encoding, which is UTF-8 unless stated. Save it as UTF-8 "
    '(in Excel, as CSV UTF-8), or state it, such as encoding = "windows-1252" (init: --encoding).'
)
# Few enough that rows are freed before the garbage collector starts to walk them.
_CHUNK_ROWS = 256
_SPACES = re.compile(r"[\s\ufeff\u200b]+")


@dataclass(frozen=True)
class FileLayout:
    """What the plan says about a table."""

    wanted: Sequence[str]
    header: Sequence[str] | None = None
    """The names of all columns, for a file that does not give them."""
    sheet: str | None = None
    keep_all: bool = False
    separator: str | None = None
    encoding: str | None = None
    has_ids: bool = False
    codes: Collection[str] = ()
    """The columns in which a stored number counts by its digits, not by its size."""
    unlabelled: bool = False
    """Whether every row counts, in a study that may name a single column."""

    @property
    def is_lenient(self) -> bool:
        """One name alone may well be a title or a value, in a draft or for a prediction."""
        return len(self.wanted) <= 1 and not self.unlabelled


@dataclass(frozen=True)
class Head:
    """What stands above a table's records."""

    line: int
    """The last line of it."""
    width: int
    positions: dict[str, int]
    headers: list[list[str]]
    """The first is the columns' names."""

    def named(self, cells: Sequence[str]) -> dict[str, str]:
        return {name: cells[at] for name, at in self.positions.items()}


@dataclass(frozen=True)
class Table:
    place: str
    columns: dict[str, Cells]
    """Wanted columns go by the plan's spelling of their names."""
    lines: np.ndarray
    names: Sequence[str]
    """Of all its columns, as the source has them."""
    typed: bool = False
    """From a file with rows and typed cells, not lines of text."""
    skipped: Sequence[Skipped] = ()
    decimal: str | None = None
    mapped: Mapping[str, MappedColumn] = field(default_factory=dict)
    unmapped: Sequence[str] = ()
    """The names in a site's mapping that the plan does not have."""

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, rows: np.ndarray) -> "Table":
        columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[rows])

    def describe(self, name: str, row: int) -> str:
        """The start of an error about one cell, or the refusal of one that is no text at all."""
        word = "row" if self.typed else "line"
        (cell,) = self.columns[name].take(np.array([row])).texts()
        place = f"{self.place}, {word} {self.lines[row]}, column {name!r}"
        if UNDECODED in cell:
            raise VeilfedError(f"{place} {NOT_DECODED}")
        return f"{place}: {quoted(cell)}"

    def text(self, name: str) -> Cells:
        """A column that is used as text. Bytes that do not decode matter only there."""
        different, codes = self.columns[name].distinct
        if broken := [at for at, cell in enumerate(different) if UNDECODED in cell]:
            self.describe(name, int(np.argmax(np.isin(codes, broken))))
        return self.columns[name]


def quoted(value: object) -> str:
    """A user's value for a message: short, and with control characters spelt out."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listing(values: Sequence[object]) -> str:
    more = f" and {len(values) - 20:,} more" if len(values) > 20 else ""
    return ", ".join(map(quoted, values[:20])) + more


def _loose(name: str) -> str:
    """Underscores and hyphens count as a space each: REDCap's a___1 and a____1 are two columns."""
    spaced = _SPACES.sub(" ", unicodedata.normalize("NFKC", name)).strip()
    return spaced.casefold().replace("_", " ").replace("-", " ").strip()


def _filled_width(cells: Sequence[str]) -> int:
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def fits(cells: Sequence[str], width: int) -> bool:
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _is_comment(cells: Sequence[str], width: int) -> bool:
    return cells[0].lstrip().startswith("#") and not fits(cells, width)


def top_rows(rows: Iterable[Row], place: str) -> list[Row]:
    """Where a header may lie, and one row more: a line that is added above must not hide it."""
    top = []
    for line, cells in rows:
        check_limit(line, MAX_ROWS, "rows", place)
        if any(map(str.strip, cells)):
            top.append((line, cells))
        if len(top) > MAX_TITLE_ROWS:
            break
    return top


def header_fit(cells: Sequence[str], layout: FileLayout) -> tuple[int, int]:
    """How many wanted columns a row names, and how wide it is."""
    return len(set(map(_loose, layout.wanted)) & set(map(_loose, cells))), _filled_width(cells)


def header_rows(top: list[Row], layout: FileLayout) -> list[Row]:
    """The rows that name every wanted column."""
    wanted = set(map(_loose, layout.wanted))
    wide = (row for row in top if len(row[1]) >= len(wanted))
    return [row for row in wide if wanted <= set(map(_loose, row[1]))]


def _titles_end(top: list[Row], width: int) -> int:
    """With no header to end them, only a few rows of one cell that is no number are titles."""
    rows = [row for row in top if not _is_comment(row[1], width)]
    for line, cells in rows[: MAX_BARE_TITLES + 1]:
        filled = [cell for cell in cells if cell.strip()]
        if len(filled) > 1 or NUMBER.fullmatch(filled[0]):
            return line - 1
    return 0


def needs_no_header(
    top: list[Row], headers: Collection[int], width: int, typed: bool = False
) -> bool:
    """Whether the rows would be a table of this width without the lines in `headers`."""
    rows = [row for row in top if row[0] not in headers]
    start = min(headers) if headers else _titles_end(top, width)
    below = [cells for line, cells in rows if line > start and not _is_comment(cells, width)]
    padded = (cells + [""] * width * typed for cells in below)
    return any(fits(cells, width) for _, cells in rows) and all(fits(c, width) for c in padded)


def find_head(top: list[Row], layout: FileLayout, place: str, typed: bool = False) -> Head:
    """The columns' names and the start of the records. Rows that disagree on them are refused."""
    if not top:
        raise VeilfedError(f"{place} is empty. Give a file with one record a row.")
    reach, stated = top[:MAX_TITLE_ROWS], layout.header
    named = header_rows(top, layout)
    own = [row for row in named if row[0] <= reach[-1][0]]
    if stated and (not own or needs_no_header(top, dict(named), len(stated), typed)):
        if not own and not any(fits(cells, len(stated)) for _, cells in reach):
            raise VeilfedError(
                f"{place} has no row with the {len(stated)} cells that task.header names. "
                "List every column of the file there, in order."
            )
        start = own[0][0] if own else _titles_end(top, len(stated))
        names, source = list(stated), "task.header"
    else:
        single = layout.is_lenient
        rows = own if single else own[:1]
        start, cells = max(rows or reach, key=lambda row: header_fit(row[1], layout))
        names, source = cells[: _filled_width(cells)], f"line {start}"
        named = [] if single else named
    positions = locate(names, layout, place)
    for line, cells in named:
        if locate(cells, layout, place) != positions:
            raise VeilfedError(
                f"{place}, line {line} names the columns in another order than {source}. "
                "Remove one of the two, or give them one order."
            )
    headers = [names, *((cells + [""] * len(names))[: len(names)] for _, cells in named)]
    return Head(start, len(names), positions, list(map(list, dict.fromkeys(map(tuple, headers)))))


def locate(names: Sequence[str], layout: FileLayout, place: str) -> dict[str, int]:
    """The position of each column to keep: as it is written or, of those left, the one like it."""
    exact: dict[str, list[int]] = {}
    alike: dict[str, list[int]] = {}
    wanted = set(layout.wanted)
    for at, name in enumerate(map(str.strip, names)):
        exact.setdefault(name, []).append(at)
        alike.setdefault(_loose(name), []).extend([at] * (name not in wanted))
    kept: dict[int, str] = {}
    for name in layout.wanted:
        found = exact.get(name) or alike.get(_loose(name), [])
        if len(found) > 1 or (found and found[0] in kept):
            raise VeilfedError(f"{place} has more than one column like {name!r}. Rename one.")
        if not found:
            raise VeilfedError(f"{place} {_lack_of(name, names)}")
        kept[found[0]] = name
    if layout.keep_all:
        kept = {found[0]: name for name, found in exact.items() if name and len(found) == 1} | kept
    return {name: at for at, name in sorted(kept.items())}


def _lack_of(name: str, names: Sequence[str]) -> str:
    garbled = [other for other in names if UNDECODED in other]
    # Where the first row is a record, its numbers are no near misses.
    words = [other[:100] for other in names if any(map(str.isalpha, other))]
    close = difflib.get_close_matches(name, words, n=1)
    if "\0" in "".join(names) or (garbled and (not close or close[0] in garbled)):
        return f"has no column {name!r}, and its header {NOT_DECODED}"
    remedy = (
        "If it has no header, name its columns with task.header (init: --header). If it has "
        "other names, give them in a mapping."
    )
    hint = f"Did you mean {quoted(close[0])}?" if close else remedy
    return f"has no column {name!r}; its columns are {listing(names)}. {hint}"


def gather(rows: Iterable[Row], head: Head, place: str, typed: bool = False) -> Table:
    """Collect the kept columns of the rows below the head."""
    skipped: list[Skipped] = []
    body = records_in(rows, head, place, typed, skipped)
    lines, blocks, count = [], [], 0
    while chunk := list(islice(body, _CHUNK_ROWS)):
        count += len(chunk)
        check_limit(count * head.width, MAX_CELLS, "cells", place)
        numbers, records = zip(*chunk, strict=True)
        lines.append(np.array(numbers))
        by_column = list(zip(*records, strict=True))
        kept = [by_column[at] for at in head.positions.values()]
        blocks.append(np.array(kept, dtype=StringDType()))
    if not blocks:
        raise VeilfedError(f"{place} has a header but no records. Give one record a row.")
    columns = {
        name: Cells(cell for block in blocks for cell in block[at].tolist())
        for at, name in enumerate(head.positions)
    }
    return Table(place, columns, np.concatenate(lines), head.headers[0], typed, skipped)


def records_in(
    rows: Iterable[Row], head: Head, place: str, typed: bool, skipped: list[Skipped]
) -> Iterator[Row]:
    """The rows that are records. One of another width is refused: its cells may have shifted."""
    start, width, headers = head.line, head.width, head.headers
    for line, cells in rows:
        if line > MAX_ROWS:
            check_limit(line, MAX_ROWS, "rows", place)
        if not (cells and (cells[0].strip() or any(map(str.strip, cells)))):
            continue
        if len(cells) != width:
            if len(cells) == 1 and _is_comment(cells, width):
                continue
            if not fits(cells + [""] * width * typed, width):
                if line <= start:
                    continue
                raise VeilfedError(
                    f"{place}, line {line} has {len(cells)} cells where the table has {width}, "
                    f"starting with {quoted(cells[0])}. Remove the line if it is a note, fill in "
                    "what it lacks, or put quotes around a value that holds the separator."
                )
            cells = (cells + [""] * width)[:width]
        # Files that were joined end to end repeat their header.
        if cells in headers:
            continue
        if line > start:
            yield line, cells
        else:
            why = "stands among the titles. Move it below the header or another record."
            skipped.append((line, head.named(cells), why))
