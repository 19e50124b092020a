"""Read delimited text, Parquet files, workbooks and data frames as a `Table`."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.dtypes import StringDType

from veilfed.data import limits
from veilfed.data.cells import EITHER_WAY, as_code
from veilfed.data.delimited import read_delimited
from veilfed.data.limits import check_limit
from veilfed.data.table import (
    FileLayout,
    Row,
    Table,
    find_head,
    fits,
    gather,
    header_fit,
    header_rows,
    listing,
    locate,
    top_rows,
)
from veilfed.errors import VeilfedError


def refuse_other_formats(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".zip", ".json", ".jsonl", ".npy", ".pt", ".pkl"):
        raise VeilfedError(
            f"{path}: {suffix} files cannot be read. Save the data as CSV, xlsx, Parquet or .npz."
        )


def read_table(path: Path, layout: FileLayout) -> Table:
    refuse_other_formats(path)
    suffix = path.suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path, layout)
        if suffix in (".xlsx", ".xlsm"):
            return _read_workbook(path, layout)
        return read_delimited(path, layout)
    except UnicodeDecodeError:
        raise VeilfedError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as CSV UTF-8)."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise VeilfedError(f"{path} cannot be read: {reason}. Check the file.") from None


def _read_workbook(path: Path, layout: FileLayout) -> Table:
    import openpyxl

    def rows(sheet: Any, codes: dict[int, str]) -> Iterator[Row]:
        # Some writers record a wrong extent, which would cut the table short.
        sheet.reset_dimensions()
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = list(map(_cell_text, values))
            for at, place in codes.items():
                if at < len(values) and isinstance(values[at], float):
                    cells[at] = _cell_text(as_code(values[at], place))
            yield line, cells

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check_limit(size, limits.MAX_TABLE_CHARACTERS, "unpacked bytes", path)
        # The warnings are about styles and extensions, which do not affect values.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            if layout.sheet is not None and layout.sheet not in sheets:
                raise VeilfedError(
                    f"{path} has no sheet {layout.sheet!r}. Set task.sheet to one of "
                    f"{listing(list(sheets))}."
                )
            titles = list(sheets) if layout.sheet is None else [layout.sheet]
            tops = {name: top_rows(rows(sheets[name], {}), str(path)) for name in titles}
            title = _only_sheet(tops, layout, path)
            place = f"{path}, sheet {title!r}"
            head = find_head(tops[title], layout, place, typed=True)
            codes = {head.positions[name]: f"{place}, column {name!r}" for name in layout.codes}
            return gather(rows(sheets[title], codes), head, place, typed=True)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise VeilfedError(
            f"{path} is not a readable xlsx workbook ({error}). Save it again, with no password."
        ) from None


def _only_sheet(tops: dict[str, list[Row]], layout: FileLayout, path: Path) -> str:
    """If the best of several were taken, one row could put another sheet in its place."""

    def fit(title: str) -> tuple[int, int]:
        return max((header_fit(cells, layout) for _, cells in tops[title]), default=(0, 0))

    def has_table(top: list[Row]) -> bool:
        width = len(layout.header or ())
        return bool(header_rows(top, layout)) or any(fits(cells, width) for _, cells in top)

    found = [title for title, top in tops.items() if has_table(top)]
    if len(layout.wanted) == 1 and layout.header is None:
        # A codebook also holds the one name that a draft looks for.
        found = [title for title in found if fit(title) == max(map(fit, found))]
    if len(found) > 1:
        raise VeilfedError(
            f"{path} has the table on several sheets: {listing(found)}. Name one with task.sheet."
        )
    return max(found or tops, key=fit)


def _cell_text(value: object) -> str:
    if isinstance(value, (list, tuple, np.ndarray)):
        return "|".join(map(str, value))
    if value is None or isinstance(value, str):
        return value or ""
    # A stored number is in no doubt, and a fourth decimal keeps its text so.
    text = str(value)
    return text + "0" if EITHER_WAY.fullmatch(text) else text


def _read_parquet(path: Path, layout: FileLayout) -> Table:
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
    return _typed_table(columns, rows, layout, str(path))


def read_frame(frame: Any, layout: FileLayout) -> Table:
    """A pandas data frame."""
    place = "The data frame"
    positions = locate([str(name) for name in frame.columns], layout, place)
    series = {name: frame.iloc[:, at] for name, at in positions.items()}
    columns = {
        name: cells.astype(object).where(cells.notna(), None).tolist()
        for name, cells in series.items()
    }
    return _typed_table(columns, len(frame), layout, place)


def _typed_table(columns: dict[str, Any], rows: int, layout: FileLayout, place: str) -> Table:
    if not rows:
        raise VeilfedError(f"{place} has no records. Give one record a row.")
    for name in layout.codes:
        where = f"{place}, column {name!r}"
        columns[name] = [as_code(value, where) for value in columns[name]]
    cells = {
        name: np.array(list(map(_cell_text, values)), dtype=StringDType())
        for name, values in columns.items()
    }
    return Table(place, cells, np.arange(1, rows + 1), typed=True)
