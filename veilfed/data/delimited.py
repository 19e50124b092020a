"""Split delimited text into cells. A record may have the file refused, but never split anew."""

import codecs
import csv
import gzip
import mmap
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from veilfed.data import limits
from veilfed.data.column import MARK_UNDECODED
from veilfed.data.limits import check_limit
from veilfed.data.table import (
    IN_QUOTES,
    NUMBER,
    FileLayout,
    Head,
    Row,
    Skipped,
    Table,
    find_head,
    fits,
    gather,
    header_fit,
    header_rows,
    needs_no_header,
    records_in,
    top_rows,
)
from veilfed.errors import VeilfedError

SEPARATORS = ",;\t| "
# Below the first size, a file is read sooner than Arrow is imported.
QUICK_FROM_BYTES, QUICK_UP_TO_BYTES = 2 << 20, 2 << 30

_INSIDE_QUOTES = '(?:[^"]++|"")*+'
_FEET_AND_INCHES = re.compile(r"\d' ?\d[\d.]*$")
_QUOTING = 'Put quotes around a cell that holds a quote, and double that quote: "12"" wide".'
_OR_CONVERT = "If the cell really spans these lines, save the table as Parquet or xlsx."


def read_delimited(path: Path, layout: FileLayout) -> Table:
    # Process-wide, and by default too small for a long document; only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))
    tops = {each: _top(path, layout, each) for each in layout.separator or SEPARATORS}
    named = {separator: header_rows(top, layout) for separator, top in tops.items()}
    separator = _by_width(tops, named, layout, path) or _by_header(tops, named, layout, path)
    head = find_head(tops[separator], layout, str(path))
    first = next((cells for line, cells in tops[separator] if line > head.line), [])
    has_names = layout.header is None and _has_row_name(first, head)
    shifted = {name: at + 1 for name, at in head.positions.items()}
    as_saved = replace(head, width=head.width + 1, positions=shifted) if has_names else head
    quotes = _QuoteCheck(path, separator, as_saved, layout.has_ids)
    with closing(_rows(path, layout, separator, quotes)) as rows:
        if has_names:
            table = gather(_without_row_names(rows, head, path), head, str(path))
        else:
            table = _quickly(rows, path, layout, separator, head)
    return replace(table, skipped=[*quotes.skipped, *table.skipped])


def _quickly(
    rows: Iterator[Row], path: Path, layout: FileLayout, separator: str, head: Head
) -> Table:
    """The lines down to the header are read here, and Arrow may take the rest."""
    above = []
    for row in rows:
        above.append(row)
        if row[0] > head.line:
            break
    is_large = above[-1][0] > head.line and path.stat().st_size >= QUICK_FROM_BYTES
    if is_large and (text := _as_utf8(path, layout)):
        from veilfed.data.plain_lines import read_plain_lines

        numeric = () if layout.keep_all else set(head.positions) - set(layout.codes)
        table = read_plain_lines(text, above[-1][0], separator, head, numeric, str(path))
        if table:
            skipped: list[Skipped] = []
            list(records_in(above[:-1], head, str(path), False, skipped))
            return replace(table, skipped=skipped)
    return gather(chain(above, rows), head, str(path))


def _has_row_name(cells: list[str], head: Head) -> bool:
    return len(cells) == head.width + 1 and bool(cells[0].strip() and cells[-1].strip())


def _without_row_names(rows: Iterable[Row], head: Head, path: Path) -> Iterator[Row]:
    """As R writes a table: each row starts with a name of its own, which the header lacks.

    A row that would also fit the header without one is refused, so no row is read in both ways.
    """
    seen = set()
    for line, cells in rows:
        is_note = not any(map(str.strip, cells)) or (len(cells) == 1 and cells[0].startswith("#"))
        if line <= head.line or cells in head.headers or is_note:
            yield line, cells
        elif _has_row_name(cells, head) and cells[0] not in seen:
            seen.add(cells[0])
            yield line, cells[1:]
        else:
            raise VeilfedError(
                f"{path}: the first record has one cell more than the header, as if it started "
                f"with a row name, but line {line} does not fit that. Give the header a name for "
                "each cell, or put quotes around a value that holds the separator."
            )


def _top(path: Path, layout: FileLayout, separator: str) -> list[Row]:
    with closing(_rows(path, layout, separator)) as rows:
        return top_rows(rows, str(path))


def _by_header(
    tops: dict[str, list[Row]], named: dict[str, list[Row]], layout: FileLayout, path: Path
) -> str:
    """The separator at which a line splits into the plan's column names."""

    def fit(separator: str) -> tuple[bool, tuple[int, int]]:
        rows = named[separator] or tops[separator]
        best = max((header_fit(cells, layout) for _, cells in rows), default=(0, 0))
        # Spaces also occur inside names and text, so they separate only where nothing else does.
        return separator != " " and best > (0, 1), best

    if not any(named.values()) and layout.header:
        width = len(layout.header)
        return max(tops, key=lambda each: sum(fits(cells, width) for _, cells in tops[each]))
    chosen = max([each for each in tops if named[each]] or tops, key=fit)
    own = {line for line, _ in named[chosen]}
    for separator, rows in named.items():
        others = [line for line, _ in rows if line not in own]
        if others and not layout.is_lenient and (separator != " " or others[0] < min(own)):
            raise VeilfedError(
                f"{path}, lines {min(own)} and {others[0]} could each be the header, with "
                f"{chosen!r} or {separator!r} between cells. Remove one, or set task.separator."
            )
    return chosen


def _by_width(
    tops: dict[str, list[Row]], named: dict[str, list[Row]], layout: FileLayout, path: Path
) -> str | None:
    """The only separator that gives the rows as many cells as task.header names, if any does."""
    if layout.header is None:
        return None
    width = len(layout.header)
    headers = {line for rows in named.values() for line, _ in rows}
    possible = [each for each, top in tops.items() if needs_no_header(top, headers, width)]
    if not possible:
        return None
    chosen = possible[0]
    rows = [cells for line, cells in tops[chosen] if line not in headers]
    for other in [each for each in tops if each != chosen]:
        # Rows such as "1, 2" fit spaces too, so spaces give way to other separators.
        if (other != " " and other in possible) or _may_hide(rows, chosen, other, width):
            raise VeilfedError(
                f"{path} could have either {chosen!r} or {other!r} between the {width} cells that "
                "task.header names. Set task.separator to the right one."
            )
    return chosen


def _may_hide(rows: list[list[str]], chosen: str, other: str, width: int) -> bool:
    """Whether these could be records with the other separator, and one line that outvoted them."""

    def could_be(cells: list[str]) -> bool:
        return "".join(cells).count(other) >= width - 1

    records = [row for row in rows if fits(row, width) and sum(map(bool, map(str.strip, row))) > 1]
    # Titles and quoted line breaks are the two places where other records could lie.
    covers = [row for row in rows if row not in records or len("".join(row).splitlines()) > 1]
    covered = could_be([cell for row in covers for cell in row])
    if chosen == " ":
        return covered or any(map(could_be, records))
    return covered and sum(other == " " or not could_be(cells) for cells in records) < 2


@dataclass
class _QuoteCheck:
    """Refuses the quotes with which one record could take in the lines of others.

    A quote that is left open runs on to a line that can close it, such as `7,12",no`. That line
    is a record or the end of a cell by its own looks, and is refused in the other role. So of two
    files that would split their common lines differently, at most one is read.
    """

    path: Path
    separator: str
    head: Head
    has_ids: bool
    skipped: list[Skipped] = field(default_factory=list)

    def __post_init__(self) -> None:
        gap = re.escape(self.separator)
        cell = rf' *+(?:"{_INSIDE_QUOTES}"|[^"{gap}\r\n]*+)'
        self.well_quoted = re.compile(rf"{cell}(?:{gap}{cell})*+[\r\n]*").fullmatch
        self.closes = re.compile(rf'({_INSIDE_QUOTES})"(?![^{gap}\r\n])').match

    def check(self, first: int, lines: list[str]) -> None:
        """The lines of a row that starts in line `first`, and spans lines or could close a cell."""
        if len(lines) == 1:
            if not self.well_quoted(lines[0]) and not self._is_record(lines[0]):
                raise VeilfedError(
                    f"{self.path}, line {first} has a quote that ends a cell, but none that "
                    f"starts it. {_QUOTING}"
                )
            return
        why = f"{IN_QUOTES} of line {first}. {_QUOTING} {_OR_CONVERT}"
        if self._is_record(lines[-1]):
            last = first + len(lines) - 1
            raise VeilfedError(f"{self.path}, line {last} reads as a record, but {why}")
        if not self.well_quoted("".join(lines)):
            raise VeilfedError(
                f"{self.path}, line {first} has both a lone quote and a cell that spans lines. "
                + _QUOTING
            )
        # One person's rows can open and close a quote around any lines. Otherwise, a line of
        # prose that happens to look like a record is no cause to refuse a file.
        if not self.has_ids and not all(map(self._whole_row, filter(str.strip, lines[1:]))):
            return
        for line, text in enumerate(lines[1:-1], first + 1):
            if cells := self._whole_row(text):
                self.skipped.append((line, self.head.named(cells), why))

    def _is_record(self, line: str) -> bool:
        """Prose seldom has a row's width, and a cell with a number or a height before its quote."""
        closed = self.closes(line)
        if not closed or not self._whole_row(line):
            return False
        cells = closed[1].split(self.separator)
        # A space after the separator is how prose goes on: "In 2024, we ...".
        numbers = (NUMBER.fullmatch(cell) for cell, after in pairwise(cells) if after[:1] != " ")
        return any(numbers) or bool(_FEET_AND_INCHES.search(cells[-1]))

    def _whole_row(self, line: str) -> list[str]:
        if line.count(self.separator) < self.head.width - 1:
            return []
        cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
        return cells if fits(cells, self.head.width) else []


def _opened(path: Path, mode: str, **options: Any) -> Any:
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, mode, **options)


def _encoding(layout: FileLayout) -> str:
    is_utf8 = codecs.lookup(layout.encoding or "utf-8").name == "utf-8"
    return "utf-8-sig" if is_utf8 else str(layout.encoding)


def _as_utf8(path: Path, layout: FileLayout) -> bytes | mmap.mmap | None:
    """The whole file, unless it is too large to hold at once."""
    if (size := path.stat().st_size) > QUICK_UP_TO_BYTES:
        return None
    with _opened(path, "rb") as file:
        if isinstance(file, gzip.GzipFile):
            content: bytes | mmap.mmap = file.read(QUICK_UP_TO_BYTES + 1)
        else:
            # A copy, as the file may be written to meanwhile. Large pages fill faster.
            content = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):
                content.madvise(mmap.MADV_HUGEPAGE)
            if file.readinto(content) < size:
                return None
    if len(content) > QUICK_UP_TO_BYTES:
        return None
    if layout.encoding is None and np.frombuffer(content, np.uint8).max(initial=0) < 128:
        return content
    return str(content, _encoding(layout), MARK_UNDECODED).encode()


def _rows(path: Path, layout: FileLayout, separator: str, quotes: _QuoteCheck | None = None) -> Any:
    with _opened(path, "rt", encoding=_encoding(layout), errors=MARK_UNDECODED, newline="") as file:
        held: list[str] = []
        reader = csv.reader(
            _lines(file, path, separator, held),
            delimiter=separator,
            skipinitialspace=True,
            strict=quotes is not None,
        )
        line = 1
        try:
            for cells in reader:
                if held:
                    if quotes and (len(held) > 1 or quotes.closes(held[0])):
                        quotes.check(line, held)
                    held.clear()
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            # A wrong separator misreads quotes; the right one reports its errors on the full pass.
            if quotes:
                raise VeilfedError(
                    f"{path}, line {line} cannot be read: {error}. Check its quotes. {_QUOTING}"
                ) from None


def _lines(file: Any, path: Path, separator: str, held: list[str]) -> Iterator[str]:
    """The file's lines. From one with a quote on, they are also kept in `held`."""
    total, longest, most = 0, limits.MAX_LINE_CHARACTERS, limits.MAX_TABLE_CHARACTERS
    while line := file.readline(longest + 1):
        total += len(line)
        if len(line) > longest or total > most:
            check_limit(len(line), longest, "characters in a line", path)
            check_limit(total, most, "characters", path)
        if not held and '"' in line and separator != " ":
            line = _requoted(line, separator)
        if held or '"' in line:
            held.append(line)
        yield line


def _requoted(line: str, separator: str) -> str:
    """A record of one line may have a cell that only starts with quoted words: "Great" film."""
    whole, cells = _quote_patterns(separator)
    if not whole(line):
        return line
    return cells(
        lambda cell: '"{}"'.format(cell[1].replace('"', '""')) if cell[1] else cell[0], line
    )


@cache
def _quote_patterns(separator: str) -> tuple[Any, Any]:
    bare = rf'[^"{re.escape(separator)}\r\n]'
    sound = rf' *+(?:"{_INSIDE_QUOTES}"|{bare}*+)(?![^{re.escape(separator)}\r\n])'
    wordy = rf'"{bare}++" *+{bare}++(?:"{bare}*+"{bare}*+)*+'
    gap = re.escape(separator)
    whole = rf"(?:{sound}{gap})*+{wordy}(?:{gap}(?:{sound}|{wordy}))*+[\r\n]*"
    return re.compile(whole).fullmatch, re.compile(rf"(?<![^{gap}])(?:{sound}|({wordy}))").sub
