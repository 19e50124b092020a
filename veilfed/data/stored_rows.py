"""Arrays too large for memory. Their rows lie in a private file, and are read when used."""

import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

import numpy as np

from veilfed.data.scratch import CACHE_VARIABLE, cache_folder
from veilfed.errors import VeilfedError

MOST_HELD_BYTES = 256 << 20
BLOCK_BYTES = 16 << 20


class _File:
    """Only this process can open it, and the system deletes it even after a crash."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        with self._naming_faults():
            self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, _close, self._file)

    @contextmanager
    def at(self, offset: int) -> Iterator[IO[bytes]]:
        with self._lock, self._naming_faults():
            self._file.seek(offset)
            yield self._file
            self._file.flush()

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise VeilfedError(
                f"Records that are too large for memory cannot be kept on disk: {error.strerror}. "
                f"Set {CACHE_VARIABLE} to a folder of your own with room for them."
            ) from None


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # a full disk has had its error
        file.close()


class StoredRows:
    """Stands in for an array. Selecting rows reads nothing, and `np.asarray` reads them."""

    def __init__(
        self, file: _File, places: np.ndarray, row_shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self._file, self._places, self.dtype = file, places, dtype
        self.shape = (len(places), *row_shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self.nbytes = len(places) * self._row_bytes

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, rows: slice | np.ndarray) -> "StoredRows":
        return StoredRows(self._file, self._places[rows], self.shape[1:], self.dtype)

    def __setitem__(self, rows: slice | np.ndarray, values: Any) -> None:
        part = self[rows]
        values = np.ascontiguousarray(np.broadcast_to(values, part.shape), self.dtype)
        for offset, content in part._runs(values):
            with self._file.at(offset) as file:
                file.write(content)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.zeros(self.shape, self.dtype)
        for offset, content in self._runs(values):
            with self._file.at(offset) as file:
                file.readinto(content)  # type: ignore[attr-defined]
        return values.astype(dtype or self.dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A simulation's worker cannot open the file, so it gets the rows themselves."""
        return np.asarray, (np.asarray(self),)

    def _runs(self, values: np.ndarray) -> Iterator[tuple[int, memoryview]]:
        """For rows that lie together in the file: where, and their bytes in `values`."""
        starts = np.flatnonzero(np.diff(self._places, prepend=-2) != 1).tolist()
        for start, stop in zip(starts, [*starts[1:], len(self)], strict=False):
            content = values[start:stop].reshape(-1).view(np.uint8).data
            yield int(self._places[start]) * self._row_bytes, content


def is_stored(array: object) -> bool:
    return isinstance(array, StoredRows)


def fits_memory(size: float) -> bool:
    return size <= MOST_HELD_BYTES


def empty_rows(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    if fits_memory(math.prod(shape) * np.dtype(dtype).itemsize):
        return np.empty(shape, dtype)
    return cast(np.ndarray, StoredRows(_File(), np.arange(shape[0]), shape[1:], np.dtype(dtype)))


class RowWriter:
    """Gathers blocks of rows: in memory while they fit, and from then on in a file."""

    def __init__(self) -> None:
        self._held: list[np.ndarray] = []
        self._file: _File | None = None
        self._like: np.ndarray | None = None
        self._rows = self.size = self._written = 0

    def add(self, block: np.ndarray) -> None:
        like = self._like = block[:0].copy() if self._like is None else self._like
        if (block.shape[1:], block.dtype) != (like.shape[1:], like.dtype):
            raise ValueError(
                f"some have shape {block.shape[1:]} and type {block.dtype}, and others "
                f"{like.shape[1:]} and {like.dtype}"
            )
        self._held.append(block)
        self._rows, self.size = self._rows + len(block), self.size + block.nbytes
        if not fits_memory(self.size):
            self._file = self._file or _File()
            with self._file.at(self._written) as file:
                file.writelines(np.ascontiguousarray(held).data for held in self._held if held.size)
            self._held, self._written = [], self.size

    def finish(self) -> np.ndarray:
        assert self._like is not None
        if self._file is None:
            return np.concatenate(self._held)
        rows = StoredRows(self._file, np.arange(self._rows), self._like.shape[1:], self._like.dtype)
        return cast(np.ndarray, rows)


def rows_a_block(row_shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, BLOCK_BYTES // max(1, math.prod(row_shape) * dtype.itemsize))


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """All rows in order, in memory a few at a time. There is at least one block."""
    step = rows_a_block(array.shape[1:], array.dtype)
    return (np.asarray(array[start : start + step]) for start in range(0, len(array) or 1, step))


def gathered(parts: Iterable[np.ndarray]) -> np.ndarray:
    writer = RowWriter()
    for part in parts:
        writer.add(part)
    return writer.finish()


def converted(array: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`change` must treat each row by itself."""
    return gathered(map(change, blocks(array))) if is_stored(array) else change(array)
