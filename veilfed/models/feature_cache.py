"""Features that outlast a run, each under a hash of its own record's inputs."""

import hashlib
import logging
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from veilfed.data.records import Inputs
from veilfed.data.stored_rows import blocks
from veilfed.errors import VeilfedError

FEATURES_FOLDER = "features"
UNUSED_SECONDS = 30 * 86_400
_KEYS_A_QUERY = 500

# Its lines reach the terminal, and never the event log.
operator = logging.getLogger("veilfed.data")


def record_keys(inputs: Inputs) -> list[bytes]:
    arrays = (
        [array for _, array in sorted(inputs.items())] if isinstance(inputs, dict) else [inputs]
    )
    return [_key(row) for row in zip(*map(_rows, arrays), strict=True)]


def _key(row: tuple[np.ndarray, ...]) -> bytes:
    state = hashlib.sha256(repr([(values.dtype.str, values.shape) for values in row]).encode())
    for values in row:
        state.update(values.tobytes())
    return state.digest()


def _rows(array: np.ndarray) -> Iterator[np.ndarray]:
    """One deep image makes floats of a whole folder, which must not change the others' keys."""
    for block in blocks(array):
        if block.dtype != np.float32:
            yield from block
            continue
        as_bytes = (block.clip(0, 1) * 255).round().astype(np.uint8)
        same = (as_bytes / np.float32(255) == block).all(axis=tuple(range(1, block.ndim)))
        yield from (as_bytes[at] if same[at] else block[at] for at in range(len(block)))


def remove_unused(folder: Path) -> None:
    for path in folder.glob("*.sqlite"):
        if time.time() - path.stat().st_mtime > UNUSED_SECONDS:
            path.unlink(missing_ok=True)


class FeatureCache:
    """One file for each model. `is_sole` says that every use brings all the records that remain,
    so that the features of any other can go."""

    def __init__(self, folder: Path, name: str, is_sole: bool) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_unused(folder)
        self._path, self._is_sole, self._is_full = folder / f"{name}.sqlite", is_sole, False

    @property
    def is_warm(self) -> bool:
        """Whether an earlier run has filled it. That follows from the runs, and from no record."""
        with self._open() as database:
            return database.execute("PRAGMA user_version").fetchone()[0] > 0

    def mark_warm(self) -> None:
        with suppress(VeilfedError), self._open() as database:
            database.execute(f"PRAGMA user_version = {int(not self._is_full)}")

    def fill(self, keys: list[bytes], result: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns the rows that it does not have."""
        layout, found = _layout(result), np.zeros(len(keys), bool)
        with self._open() as database:
            if self._is_sole:
                gone = {key for (key,) in database.execute("SELECT key FROM features")} - set(keys)
                database.executemany("DELETE FROM features WHERE key = ?", [(key,) for key in gone])
            for start in range(0, len(keys), _KEYS_A_QUERY):
                asked = keys[start : start + _KEYS_A_QUERY]
                query = (
                    f"SELECT key, value FROM features WHERE key IN ({','.join('?' * len(asked))})"
                )
                stored = dict(database.execute(query, asked))
                values = [stored.get(key, b"") for key in asked]
                rows = start + np.flatnonzero([len(value) == layout.itemsize for value in values])
                parts = np.frombuffer(b"".join(values[at - start] for at in rows), layout)
                for field, (_, array) in zip(
                    layout.names or (), sorted(result.items()), strict=True
                ):
                    array[rows] = parts[field]
                found[rows] = True
        return np.flatnonzero(~found)

    def add(self, keys: list[bytes], result: Mapping[str, np.ndarray], rows: np.ndarray) -> None:
        parts = zip(*(np.asarray(array[rows]) for _, array in sorted(result.items())), strict=True)
        values = (
            (keys[at], b"".join(part.tobytes() for part in own))
            for at, own in zip(rows, parts, strict=True)
        )
        if not self._is_full:
            try:
                with self._open() as database:
                    database.executemany("REPLACE INTO features VALUES (?, ?)", values)
            except VeilfedError as error:  # a failed run would tell how many records there are
                self._is_full = True
                operator.warning("%s This run goes on without keeping features.", error)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        self._path.touch(0o600)
        try:
            with closing(sqlite3.connect(self._path, timeout=600)) as database, database:
                database.execute("PRAGMA secure_delete = ON")
                database.execute(
                    "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)"
                )
                yield database
        except sqlite3.Error as error:
            raise VeilfedError(
                f"Cannot use the features in {self._path}: {error}. Delete that file."
            ) from None


def _layout(result: Mapping[str, np.ndarray]) -> np.dtype:
    """Of one record's stored bytes."""
    return np.dtype([("", array.dtype, array.shape[1:]) for _, array in sorted(result.items())])
