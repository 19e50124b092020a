"""From a table's file, or a site's mapping of one, to a `Table` in the plan's names and values."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from veilfed.data.cells import Matcher, positions
from veilfed.data.column import EITHER_WAY, Cells, cell_text
from veilfed.data.delimited import read_delimited
from veilfed.data.table import FileLayout, Table
from veilfed.data.typed_files import (
    PACKAGES,
    PARQUET_SUFFIXES,
    parquet_parts,
    read_package,
    read_parquet,
)
from veilfed.data.workbooks import read_workbook
from veilfed.errors import VeilfedError
from veilfed.plan.mapping import MappedColumn, load_mapping
from veilfed.plan.task import Value

_SAVE_AS = "Save the data as CSV, xlsx or Parquet."
_UNPACK = "Unpack it first."
# What a file is, and what to do: by its first bytes, or else by its suffix.
_SIGNATURES = {
    b"SQLite format 3\0": ("an SQLite database", "Export the table as CSV or Parquet."),
    b"\xd0\xcf\x11\xe0": ("an old or password-protected Office file", _SAVE_AS),
    b"\x00\x01\x00\x00Standard ": ("an Access database", "Export the table as CSV."),
    b"PK\x03\x04": ("a zip archive or a workbook", "Unpack it, or end its name with .xlsx."),
    b"PAR1\x15": ("a Parquet file", "End its name with .parquet."),
    b"<stata_dta>": ("a Stata file", "End its name with .dta."),
    b"$FL2@": ("an SPSS file", "End its name with .sav."),
    b"HEADER RECORD*": ("a SAS transport file", "End its name with .xpt."),
    b"ARROW1\0": ("an Arrow or Feather file", _SAVE_AS),
    b"\x89HDF": ("an HDF5 file", _SAVE_AS),
    b"%PDF-": ("a PDF document", _SAVE_AS),
    b"\x1f\x8b": ("packed with gzip", "End its name with .gz, if it holds delimited text."),
    b"\xfd7zXZ": ("packed with xz", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("packed with Zstandard", _UNPACK),
}
_SUFFIXES = {
    (".xls", ".xlsb", ".ods", ".numbers"): ("a spreadsheet of another kind than xlsx", _SAVE_AS),
    (".json", ".jsonl", ".ndjson"): ("a JSON file", _SAVE_AS),
    (".xml", ".html", ".htm"): ("an XML or HTML file", _SAVE_AS),
    (".rds", ".rda", ".rdata"): ("an R data file", _SAVE_AS),
    (".npy", ".pt", ".pkl", ".mat"): ("a program's own dump", "Save the data as CSV or .npz."),
    (".dcm", ".nii"): ("a DICOM or NIfTI scan", "Save the images as PNG or TIFF."),
    (".zip", ".7z", ".bz2", ".tar"): ("an archive", _UNPACK),
}
_WORKBOOKS = (".xlsx", ".xlsm")


def is_table_folder(path: Path) -> bool:
    return path.is_dir() and bool(parquet_parts(path))


def refuse_other_formats(path: Path) -> None:
    suffix = path.suffix.lower()
    found = next((what for suffixes, what in _SUFFIXES.items() if suffix in suffixes), None)
    if not found and suffix not in (*PARQUET_SUFFIXES, *PACKAGES, *_WORKBOOKS, ".gz"):
        # A pipe cannot be read twice, and a fault in opening is the reader's to report.
        start = b""
        if os.path.isfile(path) and os.access(path, os.R_OK):  # noqa: PTH113
            with path.open("rb") as file:
                start = file.read(32)
        found = next((what for mark, what in _SIGNATURES.items() if start.startswith(mark)), None)
    if found:
        raise VeilfedError(f"{path} is {found[0]}, and cannot be read as it is. {found[1]}")


def read_table(path: Path, layout: FileLayout, decimal: str | None = None) -> Table:
    if path.suffix.lower() != ".toml":
        return replace(_read_file(path, layout), decimal=decimal)
    mapping = load_mapping(path)
    own = {name: column.name or name for name, column in mapping.columns.items()}
    wanted = list(dict.fromkeys(own.get(name, name) for name in layout.wanted))
    stated = mapping.model_dump(
        include={"header", "sheet", "separator", "encoding"}, exclude_none=True
    )
    at_site = replace(layout, wanted=wanted, codes=[own.get(n, n) for n in layout.codes], **stated)
    catalog = path.parent / mapping.catalog if mapping.catalog else None
    table = _read_file(path.parent / mapping.file, at_site, catalog)

    names = list(layout.wanted)
    if layout.keep_all:
        names += [name for name in table.columns if name not in (*wanted, *own.values())]
        names += [name for name in own if own[name] in table.columns]
    plain, used = MappedColumn(), [name for name in dict.fromkeys(names) if name in own]

    def translated(columns: Mapping[str, Cells]) -> dict[str, Cells]:
        return {
            n: _recoded(
                columns[own.get(n, n)],
                mapping.columns.get(n, plain),
                n in layout.codes or layout.keep_all,
            )
            for n in names
        }

    def in_plans_words(cells: dict[str, str]) -> dict[str, str]:
        row = translated({name: Cells([cell]) for name, cell in cells.items()})
        return {name: cell.texts()[0] for name, cell in row.items()}

    return replace(
        table,
        columns=translated(table.columns),
        skipped=[(line, in_plans_words(cells), why) for line, cells, why in table.skipped],
        decimal=mapping.decimal or decimal,
        mapped={name: mapping.columns[name] for name in used},
        unmapped=[name for name in own if name not in used],
    )


def _recoded(cells: Cells, column: MappedColumn, is_code: bool) -> Cells:
    """A cell that the mapping does not list stays as it is."""
    if not (column.values or column.missing):
        return cells
    different, codes = cells.distinct
    found = positions(Cells(different).labelled(cells.labels), list(column.values)).tolist()
    texts = [cell_text(value) if is_code else _markless(value) for value in column.values.values()]
    gaps = Matcher(column.missing)

    def recoded(cell: str, at: int) -> str:
        # 99,000 need not be the code 99. Once it is a number, it is compared with the codes again.
        if not is_code and EITHER_WAY.fullmatch(cell.strip()) and cell.strip() not in column.values:
            return cell
        is_gap = max(map(gaps.position, (cell, cells.labels.get(cell, cell)))) >= 0
        return "#N/A" if is_gap else texts[at] if at >= 0 else cell

    return Cells(map(recoded, different, found), codes).labelled(
        {} if column.values else cells.labels
    )


def _markless(value: Value) -> str:
    """A mapping's numbers must not pass for evidence of the file's decimal mark: 0.05 is 5e-2."""
    if not isinstance(value, float):
        return cell_text(value)
    sign, digits, exponent = Decimal(repr(value)).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"


def _read_file(path: Path, layout: FileLayout, catalog: Path | None = None) -> Table:
    refuse_other_formats(path)
    suffix = path.suffix.lower()
    try:
        if is_table_folder(path) or (suffix in PARQUET_SUFFIXES and not path.is_dir()):
            return read_parquet(path, layout)
        if suffix in PACKAGES:
            path.stat()
            return read_package(path, layout, catalog)
        return (read_workbook if suffix in _WORKBOOKS else read_delimited)(path, layout)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise VeilfedError(f"{path} cannot be read: {reason}. Check the file.") from None
