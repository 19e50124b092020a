"""A table of text cells, and how one is found among a file's rows."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from numpy.dtypes import StringDType

from veilfed.data.limits import MAX_CELLS, MAX_ROWS, MAX_TITLE_ROWS, check_limit
from veilfed.errors import VeilfedError

Row = tuple[int, list[str]]
"""A line number and that line's cells."""

# Few enough that rows are freed before the garbage collector starts to walk them.
_CHUNK_ROWS = 256
_NAME_GAPS = re.compile(r"[\s_\-\ufeff\u200b]+")


@dataclass(frozen=True)
class Layout:
    """What the plan says about a table."""

    wanted: Sequence[str]
    header: Sequence[str] | None = None
    """The names of all columns, for a file that does not give them."""
    sheet: str | None = None
    keep_all: bool = False


@dataclass(frozen=True)
class Table:
    place: str
    columns: dict[str, np.ndarray]
    """Cells as text; wanted columns go by the plan's spelling of their names."""
    lines: np.ndarray
    typed: bool = False
    """From a file with rows and typed cells, not lines of text."""

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, rows: np.ndarray) -> "Table":
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return Table(self.place, columns, self.lines[rows], self.typed)

    def describe(self, name: str, row: int) -> str:
        """The start of an error about one cell."""
        word = "row" if self.typed else "line"
        cell = quoted(self.columns[name][row])
        return f"{self.place}, {word} {self.lines[row]}, column {name!r}: {cell}"


def quoted(value: object) -> str:
    """A user's value for a message: short, and with control characters spelt out."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listing(values: Sequence[object]) -> str:
    more = f" and {len(values) - 20:,} more" if len(values) > 20 else ""
    return ", ".join(map(quoted, values[:20])) + more


def distinct(cells: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The different cells in order of appearance, and each row's position among them."""
    seen: dict[str, int] = {}
    codes = [seen.setdefault(cell, len(seen)) for cell in cells.tolist()]
    return list(seen), np.array(codes, dtype=np.int64)


def _loose(name: str) -> str:
    return _NAME_GAPS.sub(" ", unicodedata.normalize("NFKC", name)).strip().casefold()


def _filled_width(cells: Sequence[str]) -> int:
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def header_fit(cells: Sequence[str], layout: Layout) -> tuple[int, int]:
    """How well a row would do as a table's first: larger is better, and (0, 0) is not at all."""
    found = len({_loose(name) for name in layout.wanted} & set(map(_loose, cells)))
    if layout.header is None or found == len(layout.wanted):
        return found, _filled_width(cells)
    # With no header to find, the table starts at the first row of the right width.
    filled = sum(bool(cell.strip()) for cell in cells)
    fits = _filled_width(cells) <= len(layout.header) <= len(cells)
    return 0, int(fits and filled >= min(2, len(layout.header)))


def locate(names: Sequence[str], layout: Layout, place: str) -> dict[str, int]:
    """The position of each column to keep. Letter case, spaces and underscores do not count."""
    positions: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        positions.setdefault(_loose(name), []).append(at)
    kept: dict[int, str] = {}
    for name in layout.wanted:
        found = positions.get(_loose(name), [])
        found = [at for at in found if names[at].strip() == name] or found
        if len(found) > 1 or (found and found[0] in kept):
            raise VeilfedError(f"{place} has more than one column like {name!r}. Rename one.")
        if not found:
            # Where the first row is a record, its numbers are no near misses.
            words = [other[:100] for other in names if any(map(str.isalpha, other))]
            close = difflib.get_close_matches(name, words, n=1)
            remedy = "If it has no header, name its columns with task.header (init: --header)."
            raise VeilfedError(
                f"{place} has no column {name!r}; its columns are {listing(names)}. "
                + (f"Did you mean {quoted(close[0])}?" if close else remedy)
            )
        kept[found[0]] = name
    if layout.keep_all:
        for loose, found in positions.items():
            if loose and len(found) == 1:
                kept.setdefault(found[0], names[found[0]].strip())
    return {name: at for at, name in sorted(kept.items())}


def gather(rows: Iterator[Row], layout: Layout, place: str, typed: bool = False) -> Table:
    """Find the header below any title, and collect the kept columns of the rows under it."""
    top = list(islice(rows, MAX_TITLE_ROWS))
    if not top:
        raise VeilfedError(f"{place} is empty. Give a file with one record a row.")
    fits = [header_fit(cells, layout) for _, cells in top]
    start = fits.index(max(fits))
    names: Sequence[str] = top[start][1][: _filled_width(top[start][1])]
    if layout.header is None or fits[start][0]:
        start += 1
    elif any(fits[start]):
        names = layout.header
    else:
        raise VeilfedError(
            f"{place} has no row with the {len(layout.header)} cells that task.header names. "
            "List every column of the file there, in order."
        )
    positions = locate(names, layout, place)
    body = _records(chain(top[start:], rows), names, place, typed)
    lines, blocks, count = [], [], 0
    while chunk := list(islice(body, _CHUNK_ROWS)):
        count += len(chunk)
        check_limit(count * len(names), MAX_CELLS, "cells", place)
        numbers, records = zip(*chunk, strict=True)
        lines.append(np.array(numbers))
        by_column = list(zip(*records, strict=True))
        blocks.append(np.array([by_column[at] for at in positions.values()], dtype=StringDType()))
    if not blocks:
        raise VeilfedError(f"{place} has a header but no records. Give one record a row.")
    columns = dict(zip(positions, np.concatenate(blocks, axis=1), strict=True))
    return Table(place, columns, np.concatenate(lines), typed)


def filled_rows(rows: Iterable[Row], place: str) -> Iterator[Row]:
    for line, cells in rows:
        if line > MAX_ROWS:
            check_limit(line, MAX_ROWS, "rows", place)
        if cells and (cells[0].strip() or any(map(str.strip, cells))):
            yield line, cells


def _records(rows: Iterable[Row], names: Sequence[str], place: str, typed: bool) -> Iterator[Row]:
    """The rows that are records. One of another width is refused: its cells may have shifted."""
    width, header = len(names), list(names)
    for line, cells in rows:
        if len(cells) != width:
            if len(cells) == 1 and cells[0].lstrip().startswith("#"):
                continue
            if _filled_width(cells) > width or (len(cells) < width and not typed):
                raise VeilfedError(
                    f"{place}, line {line} has {len(cells)} cells where the table has {width}, "
                    f"starting with {quoted(cells[0])}. Remove the line if it is a note, fill in "
                    "what it lacks, or put quotes around a value that holds the separator."
                )
            cells = (cells + [""] * width)[:width]
        # Files that were joined end to end repeat their header.
        if cells != header:
            yield line, cells
