"""Read records that already are arrays: .npz files, (x, y) pairs and torch datasets."""

import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from veilfed.data.limits import MAX_ARRAY_BYTES, MAX_ROWS, check_limit
from veilfed.data.records import Inputs, map_inputs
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

        return map_inputs(convert, self.inputs)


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


def read_npz(path: Path, id_name: str | None) -> Arrays:
    """Inputs are `x`, or one `x_NAME` for each named input; labels are `y`."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(max(each.file_size, _claimed(archive, each)) for each in archive.infolist())
        check_limit(size, MAX_ARRAY_BYTES, "bytes of arrays", path)
        with np.load(path, allow_pickle=False) as file:
            named = [name for name in file.files if name.startswith("x_")]
            if "x" not in file and (not named or "x_train" in named):
                raise VeilfedError(
                    f"{path} holds {listing(file.files)} but no array x. "
                    "Save it with numpy.savez(path, x=inputs, y=labels)."
                )
            return Arrays(
                str(path),
                np.asarray(file["x"])
                if "x" in file
                else {name[2:]: np.asarray(file[name]) for name in named},
                np.asarray(file["y"]) if "y" in file else None,
                np.asarray(file[id_name]) if id_name and id_name in file else None,
                integers_are_tokens="x" not in file,
            )
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise VeilfedError(
            f"{path} is not a readable .npz file ({error}). Save it with "
            "numpy.savez(path, x=inputs, y=labels), from arrays of numbers, not of Python objects."
        ) from None


def _claimed(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """The bytes that numpy would set aside for an array, going by its header."""
    if not member.filename.endswith(".npy"):
        return 0
    with archive.open(member) as file:
        first_format = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if first_format else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    return math.prod(shape) * dtype.itemsize


def read_memory(source: Any) -> Arrays:
    """A tuple (x, y) or (x, y, ids), inputs alone, or a dataset whose items are such tuples."""
    if hasattr(source, "batch_sampler"):
        raise VeilfedError(
            "The data is a DataLoader, but veilfed draws the batches itself, as privacy needs. "
            "Give its dataset, or a Subset of that."
        )
    if isinstance(source, Mapping) or hasattr(source, "shape"):
        source = (source,)
    place = "The data" if isinstance(source, tuple) else "The dataset"
    try:
        if isinstance(source, tuple):
            tokens = isinstance(source[0], Mapping) or hasattr(source[0], "detach")
        else:
            source, tokens = _read_items(source, place), True
        x, y, ids = [*source, None, None][: max(3, len(source))]
        if isinstance(x, Mapping):
            inputs: Inputs = {str(name): _inputs(x[name], tokens, place) for name in x}
        else:
            inputs = _inputs(x, tokens, place)
        return Arrays(place, inputs, _values(y), _values(ids, exact=True), tokens)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise VeilfedError(
            f"{place} cannot be read as records ({error}). Give a path, (x, y) arrays, or a "
            "Dataset whose items are (x, y) or (x, y, person id), all of one shape."
        ) from None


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
    if isinstance(value, Mapping):
        raise ValueError("only inputs can be a dict")
    array, items = _as_array(value, exact), _items(value)
    if array.size != len(items) or len(set(map(_item_type, items))) == 1:
        return array
    own = [item if type(item) in _PLAIN else _as_array(item, exact).flat[0] for item in items]
    return np.array(own, dtype=object)


def _read_items(dataset: Any, place: str) -> tuple[Any, ...]:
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
    for item in items:
        parts = item if isinstance(item, (list, tuple)) else [item]
        rows.append([kept(part, exact=at == 2) for at, part in enumerate(parts)])
        check_limit(size, MAX_ARRAY_BYTES, "bytes", place)
        check_limit(len(rows), MAX_ROWS, "records", place)
    if not rows:
        raise ValueError("it is empty")
    return tuple(map(_by_name, zip(*rows, strict=True)))


def _by_name(parts: tuple[Any, ...]) -> Any:
    names = {tuple(part) if isinstance(part, dict) else None for part in parts}
    if len(names) > 1:
        raise ValueError("its items differ in the names of their inputs, or in their order")
    return parts if None in names else {name: [part[name] for part in parts] for name in parts[0]}
