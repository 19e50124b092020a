"""Read records that already are arrays: .npz files, (x, y) pairs and torch datasets."""

import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from veilfed.data.limits import (
    MAX_ARRAY_BYTES,
    MAX_RECORD_BYTES,
    MAX_ROWS,
    MAX_STORED_BYTES,
    check_limit,
)
from veilfed.data.records import Inputs, map_inputs
from veilfed.data.stored_rows import (
    BLOCK_BYTES,
    RowWriter,
    blocks,
    converted,
    fits_memory,
    gathered,
    is_stored,
    rows_a_block,
)
from veilfed.data.table import listing
from veilfed.errors import VeilfedError

# Inputs beyond this size have hardly been scaled, and the default learning rates do not suit them.
LARGE_INPUT = 50
_PLAIN = {bool, int, float, str}


@dataclass(frozen=True)
class Arrays:
    """Inputs, with labels and person ids as the user gave them."""

    place: str
    inputs: Inputs
    labels: np.ndarray | None = None
    ids: np.ndarray | None = None
    integers_are_tokens: bool = False
    are_encoded: bool = False  # the inputs, and any masks, are as a model takes them
    origins: dict[str, np.ndarray] = field(default_factory=dict)  # each record's file and slice

    def model_inputs(self, counts: Counter[str]) -> Inputs:
        """The inputs as float32, but for uint8 and token numbers. What is not finite becomes 0."""
        named = self.inputs if isinstance(self.inputs, dict) else {"x": self.inputs}
        arrays = [*named.values(), self.labels, self.ids]
        lengths = [len(array) if array.ndim else 0 for array in arrays if array is not None]
        if len(set(lengths)) != 1 or not all(array.size for array in named.values()):
            raise VeilfedError(
                f"{self.place} has arrays of lengths {lengths}. Give them all one entry a record, "
                "along the first axis, and at least one record."
            )
        check_limit(lengths[0], MAX_ROWS, "records", self.place)

        def convert(array: np.ndarray) -> np.ndarray:
            if array.dtype.kind not in "biuf":
                raise VeilfedError(
                    f"{self.place} has inputs of type {array.dtype}. Give real numbers, or put "
                    "text and categories in a table."
                )
            if array.ndim == 1:
                array = array[:, None]
            if array.dtype == np.uint8:
                return array
            if array.dtype.kind in "iu" and self.integers_are_tokens:
                return array.astype(np.int64, copy=False)
            return _as_floats(array, counts)

        def converted_whole(array: np.ndarray) -> np.ndarray:
            is_ready = self.are_encoded or (array.dtype == np.uint8 and array.ndim > 1)
            return array if is_ready else converted(array, convert)

        return map_inputs(converted_whole, self.inputs)


def _as_floats(given: np.ndarray, counts: Counter[str]) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = given.astype(np.float32, copy=False)
    finite = np.isfinite(array)
    if not finite.all():
        counts["input values that are not finite (taken as 0)"] += int((~finite).sum())
        array = np.where(finite, array, np.float32(0))
    # Whole numbers may be tokens for the user's own model.
    if given.dtype.kind == "f" and max(array.max(), -array.min()) > LARGE_INPUT:
        large = np.count_nonzero(array > LARGE_INPUT) + np.count_nonzero(array < -LARGE_INPUT)
        advice = "models learn best from about -1 to 1: scale them by a public rule"
        counts[f"input values of a size above {LARGE_INPUT} ({advice})"] += int(large)
    return array


def read_npz(
    path: Path,
    id_name: str | None,
    max_length: int | None = None,
    counts: Counter[str] | None = None,
) -> Arrays:
    """Inputs are `x`, or one `x_NAME` for each named input; labels are `y`.

    Sequences lie end to end in `x`, and `lengths` says how long each is.
    """
    try:
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
            size = sum(max(each.file_size, _claimed(archive, each)) for each in archive.infolist())
            check_limit(size, MAX_STORED_BYTES, "bytes of arrays", path)

            def read(name: str | None) -> Any:
                return _member(archive, file, name, path) if name and name in file else None

            named = [name for name in file.files if name.startswith("x_")]
            if "x" not in file and (not named or "x_train" in named or max_length):
                raise VeilfedError(
                    f"{path} holds {listing(file.files)} but no array x. "
                    "Save it with numpy.savez(path, x=inputs, y=labels)."
                )
            inputs: Any = read("x") if "x" in file else {name[2:]: read(name) for name in named}
            found = Arrays(str(path), inputs, read("y"), read(id_name), "x" not in file)
            if max_length is None:
                if "lengths" in file and "x" in file and file["lengths"].shape != inputs.shape[:1]:
                    raise VeilfedError(f"{path} holds sequences. Set task.max_length for them.")
                return found
            if (
                "lengths" not in file
                and found.labels is not None
                and found.labels.shape[:1] != inputs.shape[:1]
            ):
                raise VeilfedError(f"{path} needs an array `lengths`, with each sequence's length.")
            sequences = _sequences(inputs, read("lengths"), path)
            padded = read_memory((sequences,), max_length, counts).inputs
            return replace(found, inputs=padded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise VeilfedError(
            f"{path} is not a readable .npz file ({error}). Save it with "
            "numpy.savez(path, x=inputs, y=labels), from arrays of numbers, not of Python objects."
        ) from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first_format = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first_format else npy.read_array_header_2_0)(file)


def _claimed(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """The bytes that numpy would set aside for an array, going by its header."""
    if not member.filename.endswith(".npy"):
        return 0
    with archive.open(member) as file:
        shape, _, dtype = _header(file)
    return math.prod(shape) * dtype.itemsize


def _member(archive: zipfile.ZipFile, arrays: Any, name: str, path: Path) -> np.ndarray:
    member = archive.getinfo(name if name in archive.namelist() else f"{name}.npy")
    size = max(member.file_size, claimed := _claimed(archive, member))
    if not fits_memory(claimed):
        with archive.open(member) as file:
            (count, *shape), by_columns, dtype = _header(file)
            if shape and dtype.kind in "biuf" and not by_columns:
                check_limit(count, MAX_ROWS, "records", path)
                check_limit(claimed // count, MAX_RECORD_BYTES, "bytes in a record", path)
                step = rows_a_block(tuple(shape), dtype)
                parts = (min(step, count - start) for start in range(0, count, step))
                return gathered(
                    np.frombuffer(file.read(claimed // count * rows), dtype).reshape(rows, *shape)
                    for rows in parts
                )
    check_limit(size, MAX_ARRAY_BYTES, "bytes of arrays", path)
    return np.asarray(arrays[name])


def _sequences(steps: np.ndarray, lengths: np.ndarray | None, path: Path) -> Iterator[np.ndarray]:
    if not steps.ndim:
        raise ValueError("x is a single number")
    if lengths is None:
        return (row for block in blocks(steps) for row in block)
    is_whole = lengths.ndim == 1 and lengths.dtype.kind in "iu" and (lengths >= 0).all()
    if not is_whole or sum(lengths.tolist()) != len(steps):
        raise VeilfedError(
            f"{path}: lengths must hold a whole number for each sequence, and add up to the "
            f"{len(steps):,} rows of x, in which the sequences lie end to end and unpadded."
        )
    ends = zip(lengths.tolist(), lengths.cumsum().tolist(), strict=True)
    return (np.asarray(steps[end - length : end]) for length, end in ends)


def read_memory(
    source: Any, max_length: int | None = None, counts: Counter[str] | None = None
) -> Arrays:
    """A tuple (x, y) or (x, y, ids), inputs alone, or a dataset whose items are such tuples."""
    if hasattr(source, "batch_sampler"):
        raise VeilfedError(
            "The data is a DataLoader, but veilfed draws the batches itself, as privacy needs. "
            "Give its dataset, or a Subset of that."
        )
    if isinstance(source, Mapping) or hasattr(source, "shape"):
        source = (source,)
    place = "The data" if isinstance(source, tuple) else "The dataset"
    padding = _Padding(max_length, Counter() if counts is None else counts) if max_length else None
    try:
        if isinstance(source, tuple):
            tokens = isinstance(source[0], Mapping) or hasattr(source[0], "detach")
            if padding:
                sequences = ((each,) for each in source[0])
                source = (*_read_items(sequences, place, tokens, padding), *source[1:])
        else:
            source, tokens = _read_items(source, place, True, padding), True
        x, y, ids = [*source, None, None][: max(3, len(source))]
        if isinstance(x, Mapping):
            inputs: Inputs = {str(name): _inputs(x[name], tokens, place) for name in x}
        else:
            inputs = _inputs(x, tokens, place)
        return Arrays(place, inputs, _values(y), _values(ids, exact=True), tokens)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise VeilfedError(
            f"{place} cannot be read as records ({error}). Give a path, (x, y) arrays, or a "
            "Dataset whose items are (x, y) or (x, y, person id), all of one shape. For sequences "
            "of unequal length, set task.max_length."
        ) from None


class _Padding:
    """To the plan's length: the longest sequence's would tell of that record."""

    def __init__(self, length: int, counts: Counter[str]) -> None:
        self._length, self._counts = length, counts

    def __call__(self, sequence: Any) -> dict[str, np.ndarray]:
        steps, length = _as_array(sequence), self._length
        if isinstance(sequence, list | tuple) and _item_type(sequence) in (*_PLAIN, list, tuple):
            steps = steps.astype(np.float64)  # Python's own 40 beside 40.5 is no mistake
        self._counts["sequences over task.max_length (cut at the end)"] += len(steps) > length
        values = np.zeros((length, *steps.shape[1:]), steps.dtype)
        values[: len(steps)] = steps[:length]
        return {"values": values, "mask": np.arange(length) < len(steps)}


class _FromLists(np.ndarray):
    """An item that was given as lists of Python's own values, and so has no type of its own."""


def _as_array(value: Any, exact: bool = False) -> np.ndarray:
    if hasattr(value, "detach"):
        # numpy has no bfloat16.
        value = value.detach().cpu()
        single = value.is_floating_point() and not (exact and value.itemsize == 8)
        return (value.float() if single else value).numpy()
    if hasattr(value, "toarray"):
        raise ValueError("a sparse matrix needs .toarray() first")
    array = np.asarray(value)
    if hasattr(value, "getbands"):
        return np.atleast_3d(array).transpose(2, 0, 1)
    return np.array(array.tolist()) if array.dtype == object else array


def _items(value: Any) -> Any:
    """The records of a container in which each has its own type; none for any other array."""
    if isinstance(value, (list, tuple)):
        return value
    if hasattr(value, "detach"):
        return []
    array = np.asarray(value)
    return array.tolist() if array.dtype == object and array.ndim else []


def _item_type(item: Any) -> type:
    while isinstance(item, (list, tuple)) and item:
        item = item[0]
    if type(item) in _PLAIN:
        return type(item)
    if isinstance(item, _FromLists):
        return type(item.item(0))
    return (item if type(item) is np.ndarray else _as_array(item, exact=True)).dtype.type


def _inputs(value: Any, tokens: bool, place: str) -> np.ndarray:
    """Items are stacked in one common type, which must not change how any of them is read."""

    def reading(kind: Any) -> tuple[bool, bool]:
        return kind == np.uint8, tokens and np.issubdtype(kind, np.integer)

    if _is_on_disk(value):
        return _stored(value)
    value = np.asarray(value) if hasattr(value, "iloc") else value
    array, kinds = _as_array(value), set(map(_item_type, _items(value)))
    # Python's own numbers are never scaled, and 40 beside 40.5 is no mistake.
    compared = kinds if array.dtype == np.uint8 else kinds - _PLAIN
    if any(reading(kind) != reading(array.dtype) for kind in compared):
        raise VeilfedError(
            f"{place} has inputs of the types {listing(sorted(kind.__name__ for kind in kinds))}. "
            "uint8 is scaled and other integers may be tokens, so give every record one type."
        )
    return array


def _values(value: Any, exact: bool = False) -> np.ndarray | None:
    """Labels or ids. Where their types differ each keeps its own, or 1 would turn into "1"."""
    if value is None:
        return None
    if _is_on_disk(value):
        return _stored(value)
    if isinstance(value, Mapping):
        raise ValueError("only inputs can be a dict")
    array, items = _as_array(value, exact), _items(value)
    if array.size != len(items) or len(set(map(_item_type, items))) == 1:
        return array
    own = [item if type(item) in _PLAIN else _as_array(item, exact).flat[0] for item in items]
    return np.array(own, dtype=object)


def _is_on_disk(value: Any) -> bool:
    is_mapped = isinstance(value, np.memmap) and value.ndim > 1 and not fits_memory(value.nbytes)
    return is_mapped or is_stored(value)


def _stored(value: np.ndarray) -> np.ndarray:
    """A copy of a user's own file, which could change during the run."""
    return value if is_stored(value) else gathered(blocks(value))


def _read_items(
    dataset: Any, place: str, tokens: bool, padding: _Padding | None
) -> tuple[Any, ...]:
    """Reads every item once, so a random transform is applied once and not at every step."""
    items = dataset
    # torch's IterableDataset inherits a __getitem__ that only raises.
    if not hasattr(dataset, "__iter__"):
        check_limit(len(dataset), MAX_ROWS, "records", place)
        items = (dataset[at] for at in range(len(dataset)))
    size = 0

    def kept(value: Any, exact: bool) -> Any:
        nonlocal size
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Mapping):
            return {name: kept(part, exact) for name, part in value.items()}
        # Copied, because a dataset may hand out one buffer again and again.
        array = np.array(_as_array(value, exact))
        if array.dtype == object:
            return array.tolist()
        size += array.nbytes
        plain = isinstance(value, (list, tuple)) and _item_type(value) in _PLAIN
        return array.view(_FromLists) if plain else array

    rows: list[list[Any]] = []
    overflow = _Overflow(place, tokens)
    for item in items:
        parts = list(item) if isinstance(item, (list, tuple)) else [item]
        parts[:1] = map(padding, parts[:1]) if padding else parts[:1]
        rows.append([kept(part, exact=at == 2) for at, part in enumerate(parts)])
        check_limit(size, MAX_STORED_BYTES, "bytes", place)
        check_limit(len(rows), MAX_ROWS, "records", place)
        if not fits_memory(size) and size - overflow.size >= BLOCK_BYTES:
            overflow.take(rows, size)
    if not rows:
        raise ValueError("it is empty")
    if overflow.size:
        return overflow.columns(rows, size)
    return tuple(map(_by_name, zip(*rows, strict=True)))


class _Overflow:
    """Takes the inputs and masks out of a dataset's items, once they outgrow memory."""

    def __init__(self, place: str, tokens: bool) -> None:
        self._place, self._tokens = place, tokens
        self._writers: dict[tuple[int, str | None], RowWriter] = {}
        self._taken = self.size = 0

    def take(self, rows: list[list[Any]], size: int) -> None:
        step = max(1, (len(rows) - self._taken) * BLOCK_BYTES // max(size - self.size, 1))
        for start in range(self._taken, len(rows), step):
            self._take_block(rows[start : start + step])
        self._taken, self.size = len(rows), size

    def columns(self, rows: list[list[Any]], size: int) -> tuple[Any, ...]:
        self.take(rows, size)
        found: list[Any] = list(zip(*rows, strict=True))
        for at in {at for at, _ in self._writers}:
            parts = {name: w.finish() for (own, name), w in self._writers.items() if own == at}
            found[at] = parts.get(None, parts)
        return tuple(found)

    def _take_block(self, rows: list[list[Any]]) -> None:
        has_masks = len(rows[0]) > 1 and np.ndim(rows[0][1]) > 1
        for at in range(1 + has_masks):
            parts = _by_name(tuple(row[at] for row in rows))
            for name, part in (parts if isinstance(parts, dict) else {None: parts}).items():
                block = _inputs(part, self._tokens, self._place)
                self._writers.setdefault((at, name), RowWriter()).add(block)
            for row in rows:
                row[at] = None


def _by_name(parts: tuple[Any, ...]) -> Any:
    names = {tuple(part) if isinstance(part, dict) else None for part in parts}
    if len(names) > 1:
        raise ValueError("its items differ in the names of their inputs, or in their order")
    return parts if None in names else {name: [part[name] for part in parts] for name in parts[0]}
