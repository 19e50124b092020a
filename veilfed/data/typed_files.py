"""Read tables whose columns have names and types: Parquet, Stata, SPSS, SAS and data frames."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from veilfed.data import limits
from veilfed.data.cells import check_code
from veilfed.data.column import ArrowCells, Cells, cell_text
from veilfed.data.limits import check_limit
from veilfed.data.table import FileLayout, Table, locate
from veilfed.errors import VeilfedError

PARQUET_SUFFIXES = (".parquet", ".pq")
# By suffix: the program, and pyreadstat's reader.
PACKAGES = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS transport", "read_xport"),
}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parquet_parts(folder: Path) -> list[Path]:
    """Writers keep their own notes in files and folders that start with a dot or an underscore."""
    found = (path for suffix in PARQUET_SUFFIXES for path in folder.rglob(f"*{suffix}"))
    inside = (path for path in found if path.is_file())
    shown = (p for p in inside if not any(n[0] in "._" for n in p.relative_to(folder).parts))
    return sorted(shown, key=lambda path: path.parts)


def read_parquet(path: Path, layout: FileLayout) -> Table:
    """One file, or a folder of parts. A subfolder such as year=2024 gives its parts a column."""
    import pyarrow as pa
    import pyarrow.parquet

    parts: list[dict[str, Any]] = []
    names, rows = [], 0
    for part in parquet_parts(path) if path.is_dir() else [path]:
        folders = part.parent.relative_to(path).parts if path.is_dir() else ()
        pairs = (name.partition("=") for name in folders)
        keys = {unquote(key): unquote(value) for key, equals, value in pairs if equals}
        try:
            with part.open("rb") as source:
                file = pyarrow.parquet.ParquetFile(source)
                own, count = file.schema_arrow.names, file.metadata.num_rows
                names = own + [key for key in keys if key not in own]
                kept = {name: names[at] for name, at in locate(names, layout, str(part)).items()}
                _check_size(rows := rows + count, len(kept), path)
                read = file.read(columns=[name for name in kept.values() if name in own])
        except pa.ArrowException as error:
            raise VeilfedError(
                f"{part} is not a readable Parquet file ({error}). Write it again."
            ) from None
        arrays = {
            key: pa.chunked_array([pa.repeat("" if value == _NO_PARTITION else value, count)])
            for key, value in keys.items()
        }
        arrays |= dict(zip(read.column_names, read.columns, strict=True))
        parts.append({name: arrays[own_name] for name, own_name in kept.items()})

    def joined(name: str) -> Cells:
        arrays = [part[name] for part in parts]
        if len({array.type for array in arrays}) > 1:  # each part is read by its own type
            each = (_from_arrow(array, name, layout, str(path)) for array in arrays)
            return Cells(text for cells in each for text in cells.texts())
        chunks = [chunk for array in arrays for chunk in array.chunks]
        return _from_arrow(pa.chunked_array(chunks, arrays[0].type), name, layout, str(path))

    shared = [name for name in parts[0] if all(name in part for part in parts)]
    return typed_table({name: joined(name) for name in shared}, names, rows, str(path))


def read_package(path: Path, layout: FileLayout, catalog: Path | None) -> Table:
    """Values that the file declares as missing are gaps. `catalog` has a SAS file's labels."""
    import pyreadstat

    program, function = PACKAGES[path.suffix.lower()]
    options = {"encoding": layout.encoding} if layout.encoding and function != "read_por" else {}

    def read(**more: Any) -> Any:
        return getattr(pyreadstat, function)(str(path), output_format="dict", **options, **more)

    try:
        with warnings.catch_warnings(action="ignore"):
            about = read(metadataonly=True)[1]
            names = about.column_names
            kept = {name: names[at] for name, at in locate(names, layout, str(path)).items()}
            _check_size(about.number_rows or 0, len(kept), path)
            most = min(limits.MAX_ROWS, limits.MAX_CELLS // len(kept)) + 1
            data, about = read(
                usecols=list(kept.values()), row_limit=0 if about.number_rows else most
            )
            labels = about.variable_value_labels
            if catalog:
                formats = pyreadstat.read_sas7bcat(str(catalog), layout.encoding)[1].value_labels
                labels = {own: formats.get(key, {}) for own, key in about.variable_to_label.items()}
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise VeilfedError(
            f"{path} is not a readable {program} file ({error}). Save it again or, if its text is "
            "at fault, state its encoding."
        ) from None
    columns = {}
    for name, own in kept.items():
        single = about.readstat_variable_types.get(own) == "float"
        values = (
            np.array(data[own], np.float32) if single and _are_numbers(data[own]) else data[own]
        )
        named = {cell_text(code): label for code, label in labels.get(own, {}).items()}
        columns[name] = _from_values(values, name, layout, str(path)).labelled(named)
    rows = len(next(iter(columns.values())))
    _check_size(rows, len(kept), path)
    return typed_table(columns, names, rows, str(path))


def read_frame(frame: Any, layout: FileLayout) -> Table:
    """A pandas data frame."""
    place, names, columns = "The data frame", [str(name) for name in frame.columns], {}
    for name, at in locate(names, layout, place).items():
        series = frame.iloc[:, at]
        if series.dtype.name == "category":
            series = series.astype(object)
        if series.dtype == object:  # each cell keeps its own type
            values = series.where(series.notna(), None).tolist()
            columns[name] = from_objects(values, name, layout, place)
        else:
            columns[name] = _from_values(series, name, layout, place)
    return typed_table(columns, names, len(frame), place)


def _are_numbers(values: Any) -> bool:
    return all(value is None or isinstance(value, float | np.floating) for value in values)


def _from_values(values: Any, name: str, layout: FileLayout, place: str) -> Cells:
    """Values of one type."""
    import pyarrow as pa

    try:
        return _from_arrow(pa.array(values, from_pandas=True), name, layout, place)
    except (pa.ArrowException, TypeError, UnicodeError):
        return from_objects(list(values), name, layout, place)


def from_objects(values: list[Any], name: str, layout: FileLayout, place: str) -> Cells:
    for value in values if name in layout.codes else ():
        check_code(value, f"{place}, column {name!r}")
    return Cells(cell_text(value, layout.encoding) for value in values)


def _from_arrow(array: Any, name: str, layout: FileLayout, place: str) -> Cells:
    import pyarrow as pa

    array = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        array = array.cast(
            pa.large_string() if pa.types.is_string_view(array.type) else pa.large_binary()
        )
    if name in layout.codes and pa.types.is_floating(array.type):
        numbers = np.abs(array.to_numpy(zero_copy_only=False))
        check_code(numbers[np.isfinite(numbers)].max(initial=0), f"{place}, column {name!r}")
    cells = ArrowCells(array, layout.encoding)
    try:
        array.validate(full=True)
        is_plain = cells.is_stored_numbers or array.type in (pa.string(), pa.large_string())
        return cells if is_plain else Cells(*cells.distinct)
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise VeilfedError(
            f"{place}, column {name!r} holds a value that cannot be read ({error}). Correct it."
        ) from None


def _check_size(rows: int, columns: int, path: Path) -> None:
    check_limit(rows, limits.MAX_ROWS, "rows", path)
    check_limit(rows * columns, limits.MAX_CELLS, "cells", path)


def typed_table(columns: Mapping[str, Cells], names: list[str], rows: int, place: str) -> Table:
    if not rows:
        raise VeilfedError(f"{place} has no records. Give one record a row.")
    return Table(place, dict(columns), np.arange(1, rows + 1), names, typed=True)
