"""The quick way through a large text file whose every line is plainly one record.

Anything else is left to `delimited`, which gives the same cells for these files too.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from veilfed.data import limits
from veilfed.data.column import USUAL_GAPS, ArrowCells, Cells
from veilfed.data.table import Head, Table

# Each column's type is tried on this many lines. A wrong guess costs only a second reading.
FIRST_LINES = 2000
_WORDS = pa.dictionary(pa.int32(), pa.string())
_LINE_END = re.compile(rb"\r\n?|\n")


def read_plain_lines(
    text: Any, first: int, separator: str, head: Head, numeric: Collection[str], place: str
) -> Table | None:
    """The records from line `first` of UTF-8 bytes on, or None if a line is not plain."""
    start = [0, *(end.end() for end in islice(_LINE_END.finditer(text), first))][first - 1]
    if separator == " " or head.width == 1:
        return None
    if text.find(b'"', start) >= 0 and not _is_plainly_quoted(text, start, separator):
        return None
    if any(text.find(x, start) >= 0 and text.find(b"0" + x, start) >= 0 for x in (b"x", b"X")):
        numeric = ()  # Arrow takes 0x10 for an integer
    read, lines = partial(_read_body, separator, head, numeric), None
    if (columns := read(text, start)) is None:
        text, lines = _without_empty_lines(text[start:], separator)
        if lines is None or (columns := read(text, 0)) is None:
            return None
    rows = len(next(iter(columns.values())))
    lines = first + (np.arange(rows) if lines is None else lines[:rows])
    if lines[-1] > limits.MAX_ROWS or rows * head.width > limits.MAX_CELLS:
        return None
    return Table(place, columns, lines, head.headers[0])


def _read_body(
    separator: str, head: Head, numeric: Collection[str], text: Any, start: int
) -> dict[str, Cells] | None:
    stop = len(text)
    while stop > start and text[stop - 1] in b"\r\n":
        stop -= 1
    if text[start : start + 3] == "\ufeff".encode():  # which Arrow would take off the first cell
        return None
    cut = next(islice(_LINE_END.finditer(text, start, stop), FIRST_LINES - 1, None), None)
    body, parse = pa.py_buffer(text).slice(start, stop - start), partial(_parse, separator, head)
    try:
        top = body.slice(0, cut.end() - start) if cut else body
        tried = parse(top, dict.fromkeys(head.positions, pa.string()))
        columns = _columns(partial(parse, body), tried, numeric)
    except pa.ArrowInvalid:
        return None
    return None if _may_have_other_rows(columns, head) else columns


def _without_empty_lines(text: bytes, separator: str) -> tuple[bytes, np.ndarray | None]:
    """Without # lines too, and the numbers of the lines that are left. None if there are none."""
    gap = re.escape(separator).encode()
    unused = re.compile(rb'\n(?:[ %b]*|#[^%b"\r\n]{0,9999})\r?(?=\n|\Z)' % (gap, gap))
    text = b"\n" + text
    dropped = [found.start() for found in unused.finditer(text)]
    if not dropped or text.count(b"\r") > text.count(b"\r\n"):
        return text, None
    starts = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    return unused.sub(b"", text)[1:], np.flatnonzero(~np.isin(starts, dropped))


def _parse(
    separator: str, head: Head, body: Any, types: Mapping[str, Any], mark: str = "."
) -> dict[str, Any]:
    by_place = {str(head.positions[name]): kind for name, kind in types.items()}
    read = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(head.width))),
            block_size=limits.MAX_LINE_CHARACTERS // 2,
        ),
        pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=by_place,
            include_columns=list(by_place),
            null_values=USUAL_GAPS,
            decimal_point=mark,
        ),
    )
    return dict(zip(types, read.columns, strict=True))


def _columns(
    parse: Callable[..., dict[str, Any]], tried: Mapping[str, Any], numeric: Collection[str]
) -> dict[str, Cells]:
    """Numbers and repeated words are converted as they are parsed, if the whole file allows."""
    firsts = {name: _as_text(array) for name, array in tried.items()}
    mark = "," if any(firsts[name].holds(",") for name in numeric) else "."

    def type_of(name: str) -> Any:
        first = firsts[name]
        if name in numeric and first.plain_numbers(mark, USUAL_GAPS) is not None:
            # As integers, a column that shows no mark so far is known to have none at all.
            return pa.float64() if first.holds(mark) else pa.int64()
        return _WORDS if len(first.distinct[0]) < len(first) / 4 else pa.string()

    def text_of(name: str) -> Cells:
        return _as_text(parse({name: pa.string()})[name])

    types = {name: type_of(name) for name in tried}
    with suppress(pa.ArrowInvalid):
        return {
            name: _as_text(array)
            if types[name] in (_WORDS, pa.string())
            else _Parsed(array, mark, firsts[name], partial(text_of, name))
            for name, array in parse(types, mark).items()
        }
    arrays = parse({name: kind if kind == _WORDS else pa.string() for name, kind in types.items()})
    return {name: _as_text(array) for name, array in arrays.items()}


def _as_text(array: Any) -> Cells:
    if array.type != _WORDS:
        return ArrowCells(pc.ascii_ltrim(array, " "))
    words = array.combine_chunks()
    return Cells(
        (word.lstrip(" ") for word in words.dictionary.to_pylist()), words.indices.to_numpy()
    )


class _Parsed(Cells):
    """A column of plain numbers. Its text is parsed again only if that is needed after all."""

    def __init__(self, numbers: Any, mark: str, first: Cells, text: Callable[[], Cells]) -> None:
        self._numbers, self._first, self._parse_text, self.labels = numbers, first, text, {}
        self._mark = mark if numbers.type == pa.float64() else None

    @cached_property
    def _text(self) -> Cells:
        return self._parse_text()

    @property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        return self._text.distinct

    def __len__(self) -> int:
        return len(self._numbers)

    def take(self, rows: np.ndarray) -> Cells:
        return (self._first if rows.max(initial=0) < len(self._first) else self._text).take(rows)

    def holds(self, character: str) -> bool:
        return character == self._mark if character in ".," else self._text.holds(character)

    def holding(self, character: str) -> np.ndarray:
        return self._text.holding(character)

    def plain_numbers(self, mark: str, gaps: Sequence[str]) -> np.ndarray | None:
        if self._mark not in (mark, None):
            return None
        parts = [part.to_numpy(zero_copy_only=False) for part in self._numbers.chunks]
        return np.concatenate(parts, dtype=np.float64)

    def gaps(self) -> np.ndarray:
        return np.asarray(self._numbers.is_null(nan_is_null=True))


def _is_plainly_quoted(text: Any, start: int, separator: str) -> bool:
    """Whether quotes stand only around whole cells, with no line break or leading space in them."""
    ends = re.escape(separator) + r"\r\n"
    cell = rf'(?:"(?:(?:[^" \r\n]|"")(?:[^"\r\n]|"")*)?"|[^"{ends}]*)'
    offsets = pa.py_buffer(np.array([start, len(text)], np.int64))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(text)])
    return bool(pc.match_substring_regex(whole, rf"\A{cell}(?:[{ends}]{cell})*\z")[0].as_py())


def _may_have_other_rows(columns: Mapping[str, Cells], head: Head) -> bool:
    """Whether, going by the kept columns, some row could be empty or a repeated header."""
    rows = np.arange(len(next(iter(columns.values()))))
    for name, cells in sorted(columns.items(), key=lambda item: isinstance(item[1], ArrowCells)):
        names = [header[head.positions[name]] for header in head.headers]
        if not isinstance(cells, _Parsed):
            texts, codes = cells.take(rows).distinct
            rows = rows[np.array([text in names or not text.strip() for text in texts])[codes]]
        elif all(Cells([own.replace(",", ".")]).plain_numbers(".", ()) is None for own in names):
            rows = rows[cells.gaps()[rows]]
        if not len(rows):
            return False
    return True
