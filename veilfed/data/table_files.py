"""Read delimited text, Parquet files, workbooks and data frames as a `Table`."""

import csv
import gzip
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.dtypes import StringDType

from veilfed.data import limits
from veilfed.data.cells import EITHER_WAY
from veilfed.data.limits import check_limit
from veilfed.data.table import Layout, Row, Table, filled_rows, gather, header_fit, listing, locate
from veilfed.errors import VeilfedError

SEPARATORS = ",;\t| "


def refuse_other_formats(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".zip", ".json", ".jsonl", ".npy", ".pt", ".pkl"):
        raise VeilfedError(
            f"{path}: {suffix} files cannot be read. Save the data as CSV, xlsx, Parquet or .npz."
        )


def read_table(path: Path, layout: Layout) -> Table:
    refuse_other_formats(path)
    suffix = path.suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path, layout)
        if suffix in (".xlsx", ".xlsm"):
            return _read_workbook(path, layout)
        return _read_delimited(path, layout)
    except UnicodeDecodeError:
        raise VeilfedError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as CSV UTF-8)."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise VeilfedError(f"{path} cannot be read: {reason}. Check the file.") from None


def _read_delimited(path: Path, layout: Layout) -> Table:
    # Process-wide, and by default too small for a long document; only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))

    def fit(separator: str) -> tuple[int, int]:
        fits = [(0, 0)]
        # A wrong separator misreads quotes; the right one reports its errors on the full pass.
        with suppress(VeilfedError), closing(_delimited_rows(path, separator)) as rows:
            for _, cells in islice(filled_rows(rows, str(path)), limits.MAX_TITLE_ROWS):
                fits.append(header_fit(cells, layout))
        return max(fits)

    fits = {separator: fit(separator) for separator in SEPARATORS}
    separator = max(SEPARATORS.strip(" "), key=fits.__getitem__)
    # Spaces also occur inside names and text, so they separate only where nothing else does.
    complete = fits[" "][0] == len(layout.wanted) or (layout.header and any(fits[" "]))
    if complete and fits[separator] <= (0, 0 if layout.header else 1):
        separator = " "
    with closing(_delimited_rows(path, separator)) as rows:
        return gather(filled_rows(rows, str(path)), layout, str(path))


def _delimited_rows(path: Path, separator: str) -> Any:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(
            _bounded_lines(file, path), delimiter=separator, skipinitialspace=True, strict=True
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise VeilfedError(
                f"{path}, line {line} cannot be read: {error}. Check its quotes: a quoted value "
                'ends at the separator, and a quote inside one is doubled ("").'
            ) from None


def _bounded_lines(file: Any, path: Path) -> Iterator[str]:
    total = 0
    while line := file.readline(limits.MAX_LINE_CHARACTERS + 1):
        total += len(line)
        if len(line) > limits.MAX_LINE_CHARACTERS or total > limits.MAX_TABLE_CHARACTERS:
            check_limit(len(line), limits.MAX_LINE_CHARACTERS, "characters in a line", path)
            check_limit(total, limits.MAX_TABLE_CHARACTERS, "characters", path)
        yield line


def _read_workbook(path: Path, layout: Layout) -> Table:
    import openpyxl

    def rows(sheet: Any) -> Iterator[Row]:
        # Some writers record a wrong extent, which would cut the table short.
        sheet.reset_dimensions()
        cells = (list(map(_cell_text, row)) for row in sheet.iter_rows(values_only=True))
        return filled_rows(enumerate(cells, 1), str(path))

    def fit(sheet: Any) -> tuple[int, int]:
        top = islice(rows(sheet), limits.MAX_TITLE_ROWS)
        return max((header_fit(cells, layout) for _, cells in top), default=(0, 0))

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check_limit(size, limits.MAX_TABLE_CHARACTERS, "unpacked bytes", path)
        # The warnings are about styles and extensions, which do not affect values.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            title = layout.sheet
            if title is None:
                fits = {name: fit(sheet) for name, sheet in sheets.items()}
                title = max(fits, key=fits.__getitem__)
                alike = [name for name in fits if any(fits[name]) and fits[name] == fits[title]]
                if len(alike) > 1:
                    raise VeilfedError(
                        f"{path} has the table on several sheets: {listing(alike)}. "
                        "Name one with task.sheet."
                    )
            if title not in sheets:
                raise VeilfedError(
                    f"{path} has no sheet {title!r}. Set task.sheet to one of "
                    f"{listing(list(sheets))}."
                )
            return gather(rows(sheets[title]), layout, f"{path}, sheet {title!r}", typed=True)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise VeilfedError(
            f"{path} is not a readable xlsx workbook ({error}). Save it again, with no password."
        ) from None


def _cell_text(value: object) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return "|".join(map(str, value))
    if value is None or isinstance(value, str):
        return value or ""
    # A stored number is in no doubt, and a fourth decimal keeps its text so.
    text = str(value)
    return text + "0" if EITHER_WAY.fullmatch(text) else text


def _read_parquet(path: Path, layout: Layout) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as source:
            file = pyarrow.parquet.ParquetFile(source)
            names, rows = file.schema_arrow.names, file.metadata.num_rows
            positions = locate(names, layout, str(path))
            check_limit(rows, limits.MAX_ROWS, "rows", path)
            check_limit(rows * len(positions), limits.MAX_CELLS, "cells", path)
            read = file.read(columns=[names[at] for at in positions.values()])
        columns = {name: read[names[at]].to_pylist() for name, at in positions.items()}
    except pyarrow.ArrowException as error:
        raise VeilfedError(
            f"{path} is not a readable Parquet file ({error}). Write it again."
        ) from None
    return _typed_table(columns, rows, str(path))


def read_frame(frame: Any, layout: Layout) -> Table:
    """A pandas data frame."""
    place = "The data frame"
    positions = locate([str(name) for name in frame.columns], layout, place)
    series = {name: frame.iloc[:, at] for name, at in positions.items()}
    columns = {
        name: cells.astype(object).where(cells.notna(), None) for name, cells in series.items()
    }
    return _typed_table(columns, len(frame), place)


def _typed_table(columns: dict[str, Any], rows: int, place: str) -> Table:
    if not rows:
        raise VeilfedError(f"{place} has no records. Give one record a row.")
    cells = {
        name: np.array(list(map(_cell_text, values)), dtype=StringDType())
        for name, values in columns.items()
    }
    return Table(place, cells, np.arange(1, rows + 1), typed=True)
