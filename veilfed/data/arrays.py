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
            parts = [_as_arrays(part) for part in source]
            tokens = isinstance(source[0], Mapping) or hasattr(source[0], "detach")
        else:
            parts, tokens = _stack_items(source, place), True
        inputs, labels, ids = [*parts, None, None][: max(3, len(parts))]
        if isinstance(labels, dict) or isinstance(ids, dict):
            raise ValueError("only inputs can be a dict")
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise VeilfedError(
            f"{place} cannot be read as records ({error}). Give a path, (x, y) arrays, or a "
            "Dataset whose items are (x, y) or (x, y, person id), all of one shape."
        ) from None
    assert inputs is not None
    return Arrays(place, inputs, labels, ids, tokens)


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        # numpy has no bfloat16.
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    if hasattr(value, "toarray"):
        raise ValueError("a sparse matrix needs .toarray() first")
    array = np.asarray(value)
    if hasattr(value, "getbands"):
        return np.atleast_3d(array).transpose(2, 0, 1)
    return np.array(array.tolist()) if array.dtype == object else array


def _as_arrays(value: Any) -> Inputs:
    if isinstance(value, Mapping):
        return {str(name): _as_array(part) for name, part in value.items()}
    return _as_array(value)


def _stack_items(dataset: Any, place: str) -> list[Inputs]:
    """Reads every item once, so a random transform is applied once and not at every step."""
    items = dataset
    # torch's IterableDataset inherits a __getitem__ that only raises.
    if not hasattr(dataset, "__iter__"):
        check_limit(len(dataset), MAX_ROWS, "records", place)
        items = (dataset[at] for at in range(len(dataset)))
    rows: list[list[Any]] = []
    size = 0
    for item in items:
        row = [_as_arrays(part) for part in (item if isinstance(item, tuple | list) else [item])]
        # Copied, because a dataset may hand out one buffer again and again.
        rows.append([map_inputs(np.array, part) for part in row])
        inputs: Any = row[0].values() if isinstance(row[0], dict) else row[:1]
        size += sum(array.nbytes for array in inputs)
        check_limit(size, MAX_ARRAY_BYTES, "bytes", place)
        check_limit(len(rows), MAX_ROWS, "records", place)
    if not rows:
        raise ValueError("it is empty")
    return [
        {name: np.stack([part[name] for part in parts]) for name in parts[0]}
        if isinstance(parts[0], dict)
        else np.stack(parts)
        for parts in zip(*rows, strict=True)
    ]
