"""One column's cells, held as text or by Arrow. Both kinds give the same answers."""

import codecs
import datetime
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
from numpy.dtypes import StringDType

# Stands for bytes that do not decode. Unicode sets it aside for such use, so no real text has it.
UNDECODED = "\ufdd0"
MARK_UNDECODED = "veilfed-mark"
codecs.register_error(MARK_UNDECODED, lambda error: (UNDECODED, error.end))

USUAL_GAPS = ("", "?", "NA", "N/A", "NULL", "null", ".", "-")
# Such as 1,234 and 1.234.
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def cell_text(value: Any, encoding: str | None = None) -> str:
    """A stored value as a person would write it."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(encoding or "utf-8", MARK_UNDECODED).rstrip(" \0")
    if isinstance(value, list | tuple | np.ndarray):
        parts = value.flat if isinstance(value, np.ndarray) else value
        return "|".join(cell_text(part, encoding) for part in parts)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time.min:
        return value.date().isoformat()
    text = str(value)  # for a float32, the shortest digits that give it back
    if isinstance(value, Decimal) and value.is_finite():
        text = format(value, "f")
        text = text.rstrip("0").rstrip(".") if "." in text else text
    elif isinstance(value, float | np.floating):
        if math.isnan(value):
            return ""
        # One gap or fraction turns a column's integers to floats.
        text = str(int(float(text))) if value.is_integer() and abs(float(value)) < 2**53 else text
    # A stored number is in no doubt, and a fourth decimal keeps its text so.
    return text + "0" if EITHER_WAY.fullmatch(text) else text


def as_written(numbers: np.ndarray) -> np.ndarray:
    """As float64. A float32 6.4 becomes 6.4, and not 6.400000095."""
    if numbers.dtype.kind != "f" or numbers.dtype.itemsize >= 8:
        return numbers.astype(np.float64, copy=False)
    different, codes = np.unique(numbers, return_inverse=True)
    return different.astype(str).astype(np.float64)[codes]


class Cells:
    """`labels` are a statistics package's names for some of the values."""

    is_stored_numbers = False

    def __init__(self, texts: Iterable[str], codes: np.ndarray | None = None) -> None:
        """One text a row or, with `codes`, the texts that those point to."""
        seen: dict[str, int] = {}
        own = np.array([seen.setdefault(text, len(seen)) for text in texts], dtype=np.int64)
        if codes is not None:
            own = codes if len(seen) == len(own) else own[codes]
        self._distinct = list(seen), own
        self.labels: Mapping[str, str] = {}

    @property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The different cells, and each row's position among them."""
        return self._distinct

    def __len__(self) -> int:
        return len(self.distinct[1])

    def texts(self) -> list[str]:
        values, codes = self.distinct
        return [values[code] for code in codes.tolist()]

    def take(self, rows: np.ndarray) -> "Cells":
        values, codes = self.distinct
        is_used = np.bincount(codes := codes[rows], minlength=len(values)) > 0
        used = (values[at] for at in np.flatnonzero(is_used).tolist())
        return Cells(used, (np.cumsum(is_used) - 1)[codes]).labelled(self.labels)

    def head(self, rows: int) -> list[str]:
        """The different cells among the first so many."""
        return self.take(np.arange(min(rows, len(self)))).distinct[0]

    def labelled(self, labels: Mapping[str, str]) -> "Cells":
        self.labels = labels
        return self

    def holds(self, character: str) -> bool:
        return bool(self.holding(character).any())

    def holding(self, character: str) -> np.ndarray:
        values, codes = self.distinct
        return np.array([character in value for value in values], dtype=bool)[codes]

    def plain_numbers(self, mark: str, gaps: Sequence[str]) -> np.ndarray | None:
        """The quick way: None unless each cell is one of `gaps`, or a number in its barest form."""
        values, codes = self.distinct
        texts = np.array(["nan" if value in gaps else value for value in values], StringDType())
        # Python's own syntax allows 1_000.
        if any((np.strings.find(texts, other) >= 0).any() for other in "_" + "." * (mark == ",")):
            return None
        try:
            with np.errstate(over="ignore"):
                return np.strings.replace(texts, mark, ".").astype(np.float64)[codes]
        except ValueError:
            return None


class ArrowCells(Cells):
    """Makes Python's strings only for what is asked, and only once for each value."""

    def __init__(self, array: Any, encoding: str | None = None) -> None:
        import pyarrow as pa
        import pyarrow.compute as pc

        self._pa, self._pc, self._array, self._encoding, self.labels = pa, pc, array, encoding, {}
        self._is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
        self._is_float = pa.types.is_floating(array.type)
        self.is_stored_numbers = self._is_float or pa.types.is_integer(array.type)

    @cached_property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        values, codes = self._array, None
        if self._is_float:
            values, codes = np.unique(values.to_numpy(zero_copy_only=False), return_inverse=True)
        elif self._is_text or self.is_stored_numbers:
            unique = self._pc.unique(values)
            values, codes = unique.to_pylist(), np.asarray(self._pc.index_in(values, unique))
        else:
            values = values.to_pylist()
        return Cells((cell_text(value, self._encoding) for value in values), codes).distinct

    def __len__(self) -> int:
        return len(self._array)

    def take(self, rows: np.ndarray) -> Cells:
        leading = len(rows) and rows[0] == 0 and (np.diff(rows) == 1).all()
        # To take from an array in chunks, Arrow first joins them all.
        taken = self._array.slice(0, len(rows)) if leading else self._array.take(rows)
        return ArrowCells(taken, self._encoding).labelled(self.labels)

    def holding(self, character: str) -> np.ndarray:
        if not self._is_text:
            return super().holding(character)
        return np.asarray(self._pc.match_substring(self._array, character).fill_null(False))

    def plain_numbers(self, mark: str, gaps: Sequence[str]) -> np.ndarray | None:
        pa, pc, array = self._pa, self._pc, self._array
        if self.is_stored_numbers:
            return as_written(array.to_numpy(zero_copy_only=False))
        if not self._is_text:
            return super().plain_numbers(mark, gaps)
        if Cells(self.head(100)).plain_numbers(mark, gaps) is None:
            return None  # Arrow would word an error for each cell
        if pc.any(is_gap := pc.is_in(array, pa.array(gaps, array.type))).as_py():
            array = pc.if_else(is_gap, None, array)
        if mark == ",":
            if self.holds("."):
                return None
            array = pc.replace_substring(array, ",", ".")
        try:
            return array.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None
