"""Read the one sheet of a workbook that holds the table."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from veilfed.data import limits
from veilfed.data.cells import check_code
from veilfed.data.column import cell_text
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
    top_rows,
)
from veilfed.errors import VeilfedError


def read_workbook(path: Path, layout: FileLayout) -> Table:
    import openpyxl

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
            tops = {
                name: top_rows(_rows(sheets[name], {}, {}, set()), str(path)) for name in titles
            }
            title = _only_sheet(tops, layout, path)
            place = f"{path}, sheet {title!r}"
            head = find_head(tops[title], layout, place, typed=True)
            codes = {head.positions[name]: f"{place}, column {name!r}" for name in layout.codes}
            blanks: set[str] = set()
            rows = _rows(sheets[title], codes, head.positions.values(), blanks)
            table = gather(rows, head, place, typed=True)
            if blanks:
                _check_formulas(openpyxl.load_workbook(file, read_only=True)[title], blanks, place)
            return table
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise VeilfedError(
            f"{path} is not a readable xlsx workbook ({error}). Save it again, with no password."
        ) from None


def _rows(
    sheet: Any, codes: dict[int, str], used: Collection[int], blanks: set[str]
) -> Iterator[Row]:
    """`blanks` gets the used cells that the file lists with no value."""
    # Some writers record a wrong extent, which would cut the table short.
    sheet.reset_dimensions()
    for line, cells in enumerate(sheet.iter_rows(), 1):
        for at in used:
            if at < len(cells) and (cell := cells[at]).value is None and cell.data_type == "n":
                blanks.update([cell.coordinate] if hasattr(cell, "coordinate") else ())
            elif at < len(cells) and at in codes:
                check_code(cells[at].value, codes[at])
        yield line, list(map(_shown, cells))


def _shown(cell: Any) -> str:
    """A percentage keeps its sign, so that it is read as in the sheet's CSV."""
    if type(cell.value) in (int, float) and cell.number_format.endswith("0%"):
        return cell_text(Decimal(repr(cell.value)).scaleb(2)) + "%"
    return cell_text(cell.value)


def _check_formulas(sheet: Any, blanks: set[str], place: str) -> None:
    sheet.reset_dimensions()
    for cells in sheet.iter_rows():
        for cell in cells:
            if cell.data_type == "f" and cell.coordinate in blanks:
                raise VeilfedError(
                    f"{place}, cell {cell.coordinate} is a formula with no saved value. Open the "
                    "workbook in a spreadsheet program, and save it from there."
                )


def _only_sheet(tops: dict[str, list[Row]], layout: FileLayout, path: Path) -> str:
    """If the best of several were taken, one row could put another sheet in its place."""

    def fit(title: str) -> tuple[int, int]:
        return max((header_fit(cells, layout) for _, cells in tops[title]), default=(0, 0))

    def has_table(top: list[Row]) -> bool:
        width = len(layout.header or ())
        return bool(header_rows(top, layout)) or any(fits(cells, width) for _, cells in top)

    found = [title for title, top in tops.items() if has_table(top)]
    if layout.is_lenient and layout.header is None:
        # A codebook also holds the one name that a draft looks for.
        found = [title for title in found if fit(title) == max(map(fit, found))]
    if len(found) > 1:
        raise VeilfedError(
            f"{path} has the table on several sheets: {listing(found)}. Name one with task.sheet."
        )
    return max(found or tops, key=fit)
