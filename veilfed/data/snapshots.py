"""A data set as it was when it was last read, in a form that no plan can fail on.

Taking a snapshot may refuse the source, to the operator. Loading one refuses nothing: a cell that
is not what the plan takes it for is missing, and a record without a label of the plan is left out.
"""

import hmac
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from veilfed.agreement.files import write_atomically
from veilfed.data.arrays import Arrays
from veilfed.data.cells import UNKNOWN, is_missing, positions
from veilfed.data.column import Cells, cell_text
from veilfed.data.dense_tasks import next_tokens
from veilfed.data.features import check_strict, encode_inputs
from veilfed.data.labels import is_number, numeric_labels, table_targets
from veilfed.data.limits import MAX_ARRAY_BYTES, check_limit
from veilfed.data.loading import persons_in, report_counts
from veilfed.data.numbers import NumberReader, is_percentage
from veilfed.data.records import Inputs, Records, map_inputs
from veilfed.data.table import IN_QUOTES, FileLayout, Table, locate
from veilfed.errors import VeilfedError
from veilfed.plan.mapping import MappedColumn
from veilfed.plan.task import Column, TaskPlan, Value, comparable

FORMAT_VERSION = "1"
# The one column of a data set of images or arrays.
LABEL = "label"


class Snapshot:
    """`task` gives only the id and how it is matched. `codes` are held to the file."""

    def __init__(
        self,
        data: Table | Arrays,
        names: Sequence[str],
        task: TaskPlan,
        codes: Mapping[str, list[Value]],
    ) -> None:
        counts, self._tensors = Counter[str](), dict[str, np.ndarray]()
        table = data if isinstance(data, Table) else self._keep_inputs(data, counts)
        for line, cells, why in table.skipped:
            if IN_QUOTES in why or any(map(is_number, cells.values())):
                raise VeilfedError(f"{table.place}, line {line} reads as a record, but {why}")
        for name, values in codes.items():
            strays = positions(table.text(name), values) == UNKNOWN
            check_strict(table, name, Column(categories=values, strict=True), strays)
        for at, name in enumerate(names):
            self._keep_column(at, table, name, counts)
        self.rows = self.units = len(table)
        self._ids: Cells | None = None
        if (persons := persons_in(data, task, np.arange(len(table)), counts)) is not None:
            self._tensors["persons"], self.units = persons, int(persons.max()) + 1
            ids = data.ids if isinstance(data, Arrays) else None
            self._ids = table.text(str(task.id)) if ids is None else Cells(map(cell_text, ids.flat))
        self._about = {
            "names": list(names),
            "labels": {name: table.columns[name].labels for name in names},
            "mapped": {name: column.model_dump() for name, column in table.mapped.items()},
            "numbered": isinstance(data, Arrays) and np.asarray(data.labels).dtype.kind in "biuf",
        }
        report_counts(table.place, counts)

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self._tensors["inputs"].shape[1:] if "inputs" in self._tensors else None

    def hold_out(self, share: float, secret: bytes) -> None:
        """Each id's coin follows from the id alone, however it is spelt and wherever it lies."""
        assert self._ids is not None
        ids, rows = self._ids.distinct
        texts = (str(comparable(each)).encode(errors="replace") for each in ids)
        coins = np.frombuffer(b"".join(hmac.digest(secret, t, "sha256")[:8] for t in texts), ">u8")
        self._tensors["held_out"] = (coins / 2.0**64 < share)[rows]

    def save(self, path: Path) -> None:
        tensors = {key: np.ascontiguousarray(array) for key, array in self._tensors.items()}
        content = tensors | {"about": _as_bytes(self._about)}
        write_atomically(path, safetensors.numpy.save(content, {"version": FORMAT_VERSION}), True)

    def _keep_inputs(self, data: Arrays, counts: Counter[str]) -> Table:
        inputs, labels = data.model_inputs(counts), data.labels
        if isinstance(inputs, dict) or labels is None or labels.size != len(labels):
            raise VeilfedError(
                f"{data.place} cannot be a data set: that needs one array x, and one label a "
                "record in y. Use it in a single run, with `veilfed site PLAN ROSTER`."
            )
        check_limit(inputs.nbytes, MAX_ARRAY_BYTES, "bytes of arrays", data.place)
        self._tensors["inputs"] = inputs
        cells = {LABEL: Cells(map(cell_text, labels.flat))}
        return Table(data.place, cells, np.arange(1, len(labels) + 1), [LABEL], typed=True)

    def _keep_column(self, at: int, table: Table, name: str, counts: Counter[str]) -> None:
        texts, codes = table.text(name).distinct
        numbers = NumberReader(table, {name: None}).where_numbers(name)
        if (gaps := np.isnan(numbers)).mean() < 0.5:
            words = [not is_missing(texts[code]) for code in codes[gaps].tolist()]
            counts[f"among the numbers of {name!r} that are none (missing to a run)"] += sum(words)
        self._tensors |= {
            f"{at}/texts": _as_bytes(texts),
            f"{at}/codes": codes.astype(np.int32),
            f"{at}/numbers": numbers,
            f"{at}/percent": np.array(list(map(is_percentage, texts)), bool)[codes],
        }


def load_snapshot(path: Path, task: TaskPlan, folder: Path, held_out: bool | None) -> Records:
    """`held_out` takes the test share alone, or all but that. None takes every record."""
    lenient = {name: c.model_copy(update={"strict": False}) for name, c in task.columns.items()}
    task = task.model_copy(update={"columns": lenient, "other_labels": "skip"})
    try:
        with safetensors.safe_open(path, "numpy") as file, np.errstate(all="ignore"):
            if file.metadata()["version"] != FORMAT_VERSION:
                raise VeilfedError(f"{path} is from a newer veilfed. Upgrade veilfed.")
            stored = set(file.keys())
            inputs, targets, kept = _encode(file, task, folder)
            if held_out is not None and "held_out" in stored:
                kept &= file.get_tensor("held_out") == held_out
            persons = file.get_tensor("persons")[kept] if "persons" in stored else None
    except (safetensors.SafetensorError, OSError):
        raise VeilfedError(f"{path} is missing or damaged. Refresh the data set.") from None
    return Records(map_inputs(lambda array: array[kept], inputs), targets[kept], persons)


def _encode(file: Any, task: TaskPlan, folder: Path) -> tuple[Inputs, np.ndarray, np.ndarray]:
    about, counts = json.loads(file.get_tensor("about").tobytes()), Counter[str]()
    if not task.columns:
        task = task.model_copy(update={"label": LABEL})
        # As for any array, numbers are positions among classes that have names.
        if about["numbered"] and all(isinstance(comparable(c), str) for c in task.classes or [0]):
            task = task.model_copy(update={"classes": list(range(len(task.classes or ())))})
    wanted = FileLayout([*task.columns, *task.label_columns])
    numbers = _StoredNumbers(file, about, locate(about["names"], wanted, "The data set"))
    numeric = {*numeric_labels(task), *(name for name, c in task.columns.items() if c.range)}
    table = numbers.table
    table.columns.update(
        {name: numbers.cells(name) for name in wanted.wanted if name not in numeric}
    )
    targets, labelled = table_targets(table, task, numbers, counts)
    if not task.columns:
        return file.get_tensor("inputs"), targets, labelled
    inputs = encode_inputs(table, task, numbers, folder, counts)
    return inputs, targets if (own := next_tokens(task, inputs)) is None else own, labelled


class _StoredNumbers(NumberReader):
    """The site's own decimal mark was applied when the snapshot was taken."""

    def __init__(self, file: Any, about: Mapping[str, Any], places: Mapping[str, int]) -> None:
        self._file, self._places = file, places
        own = {name: about["names"][at] for name, at in places.items()}
        self._labels = {name: about["labels"][own[name]] for name in own}
        mapped = {
            n: MappedColumn(**about["mapped"][o]) for n, o in own.items() if o in about["mapped"]
        }
        (rows,) = file.get_slice("0/codes").get_shape()
        super().__init__(Table("The data set", {}, np.arange(rows), [], mapped=mapped), {})

    def cells(self, name: str) -> Cells:
        texts = json.loads(self._part(name, "texts").tobytes())
        return Cells(texts, self._part(name, "codes")).labelled(self._labels[name])

    def _values(self, name: str, words: Sequence[str], per_cent: float) -> np.ndarray:
        values = self._part(name, "numbers") / np.where(self._part(name, "percent"), per_cent, 1)
        if words:
            (texts, codes), gaps = self.cells(name).distinct, set(map(comparable, words))
            values[np.array([comparable(text) in gaps for text in texts])[codes]] = np.nan
        return values

    def _part(self, name: str, part: str) -> np.ndarray:
        return self._file.get_tensor(f"{self._places[name]}/{part}")


def _as_bytes(content: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(content).encode(), np.uint8)
