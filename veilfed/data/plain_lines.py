"""The quick way through a large text file whose every line is plainly one record.

Anything else is left to `delimited`, which gives the same cells for these files too.
"""

import re
from typing import Any, TextIO

import numpy as np

from veilfed.data import limits
from veilfed.data.column import ArrowCells, Cells
from veilfed.data.table import Head, Table


def read_plain_lines(
    file: TextIO, first: int, separator: str, head: Head, place: str
) -> Table | None:
    """The records from line `first` on, or None if a line is not plain."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    if separator == " " or head.width == 1:
        return None
    for _ in range(first - 1):
        file.readline()
    body = _rest_of(file)
    if body is None or body.startswith("\ufeff".encode()):  # which Arrow would take off
        return None
    if b'"' in body and not _is_plainly_quoted(body, separator):
        return None
    names = list(map(str, range(head.width)))
    kept = [names[at] for at in head.positions.values()]
    try:
        read = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(body)),
            pyarrow.csv.ReadOptions(column_names=names, block_size=limits.MAX_LINE_CHARACTERS // 2),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(kept, pa.string()),
                include_columns=kept,
            ),
        )
    except pa.ArrowInvalid:
        return None
    rows, arrays = read.num_rows, read.columns
    if b" " in body:
        arrays = [pc.ascii_ltrim(array, " ") for array in arrays]
    over = first + rows > limits.MAX_ROWS or rows * head.width > limits.MAX_CELLS
    if over or _may_have_other_rows(arrays, head):
        return None
    columns: dict[str, Cells] = dict(zip(head.positions, map(ArrowCells, arrays), strict=True))
    return Table(place, columns, np.arange(first, first + rows), head.headers[0])


def _rest_of(file: TextIO) -> bytearray | None:
    """As UTF-8, without the empty lines at its end. None if it is too long."""
    body = bytearray()
    while part := file.read(1 << 20):
        body += part.encode()
        if len(body) > limits.MAX_TABLE_CHARACTERS // 2:
            return None
    while body.endswith((b"\n", b"\r")):
        body.pop()
    return body


def _is_plainly_quoted(body: bytearray, separator: str) -> bool:
    """Whether quotes stand only around whole cells, with no line break or leading space in them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    ends = re.escape(separator) + r"\r\n"
    cell = rf'(?:"(?:(?:[^" \r\n]|"")(?:[^"\r\n]|"")*)?"|[^"{ends}]*)'
    offsets = pa.py_buffer(np.array([0, len(body)], np.int64))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(body)])
    return bool(pc.match_substring_regex(whole, rf"\A{cell}(?:[{ends}]{cell})*\z")[0].as_py())


def _may_have_other_rows(arrays: list[Any], head: Head) -> bool:
    """Whether, going by the kept columns, some row could be empty or a repeated header."""
    import pyarrow as pa
    import pyarrow.compute as pc

    suspects = None
    for array, at in zip(arrays, head.positions.values(), strict=True):
        array = array if suspects is None else array.filter(suspects).combine_chunks()
        named = pc.is_in(array, pa.array([header[at] for header in head.headers]))
        unfilled = pc.invert(pc.match_substring_regex(array, "[!-~]"))
        found = np.asarray(pc.or_(named, unfilled))
        if not found.any():
            return False
        if suspects is None:
            suspects = found.copy()
        else:
            suspects[suspects] = found
    return True
