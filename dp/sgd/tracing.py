"""Follows each value through one call of a model, to show that rows never meet.

Every element of memory has a label: the row that it came from, if any. Views share memory, and so
need no rule. While no labelled value reaches Python, the calls are the same for all records and
weights, so one trace on made-up records speaks for every batch of that shape.
"""

import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dp.sgd.batch import Batch, map_inputs
from dp.sgd.label_rules import CONSTANT, FIRST_ROW, MEET, SHARED, Untraceable, output_labels

_STEERS = "lets records, weights or draws steer Python code"
_OWN_BACKWARD = "has a backward pass written in Python"
# These read memory without a call that the dispatcher sees.
_READERS = {
    "__array__", "__bool__", "__complex__", "__dlpack__", "__float__", "__format__", "__index__",
    "__int__", "__reduce_ex__", "__repr__", "apply_", "data_ptr", "item", "map2_", "map_", "numpy",
    "storage", "tolist", "untyped_storage",
}  # fmt: skip
# And these, the tensors in a list or after their first argument.
_LIST_READERS = {"as_tensor", "asarray", "new", "new_tensor", "tensor", "tensor_split"}
_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, __file__))


@dataclass(frozen=True)
class Trace:
    objection: str | None  # completes "the model ...", if its rows cannot share a batch
    values_per_row: int  # how many values the call computes, for each row
    # Whether a tensor of the call has the rows along its first axis, whole and in order.
    in_order: Callable[[Tensor], bool]
    # For each row, a number that changes with any bit that was computed from it.
    checksums: Tensor


def trace(
    model: nn.Module, call: Callable[[Batch], Tensor], records: Batch, checksums: bool = False
) -> Trace:
    """`call` runs the model, and gives a tensor whose first axis is the rows."""
    rows = len(records)
    sums = torch.zeros(FIRST_ROW + rows + 1, dtype=torch.int64, device=records.targets.device)
    labels = _Labels(sums if checksums else None)
    own = torch.arange(rows, dtype=torch.int16, device=records.targets.device) + FIRST_ROW

    def by_row(values: Tensor) -> Tensor:
        return own.view(-1, *[1] * (values.dim() - 1))

    def labelled(values: Tensor) -> Tensor:
        values = values.clone()
        labels.write(values, by_row(values))
        return values

    def in_order(values: Tensor) -> bool:
        found = labels.read(values).reshape(rows, -1)
        return not ((found >= FIRST_ROW) & (found != by_row(found))).any()

    for parameter in model.parameters():
        if parameter.requires_grad:
            labels.write(parameter, SHARED)
    records = Batch(map_inputs(labelled, records.inputs), labelled(records.targets))
    with _Readers(labels), labels:
        result = call(records)
    objection = labels.objection or (None if in_order(result) else MEET)
    if _has_python_backward(result):
        objection = objection or _OWN_BACKWARD
    return Trace(objection, labels.values // rows, in_order, sums[FIRST_ROW:-1])


class _Labels(TorchDispatchMode):
    """An objection is noted and not raised, since the model could catch an error."""

    def __init__(self, checksums: Tensor | None) -> None:
        super().__init__()
        self._checksums = checksums  # by label, with all by-products in the last place
        self.objection: str | None = None
        self.values = 0
        # By storage: one label for all of it, or one for each element.
        self._labels: weakref.WeakKeyDictionary[Any, int | Tensor] = weakref.WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes a second."""
        return False

    def object(self, objection: str) -> None:
        """Note the first objection, with the line of the model's code that is running."""
        if self.objection is None:
            frames = reversed(traceback.extract_stack())
            frame = next(frame for frame in frames if not frame.filename.startswith(_LIBRARIES))
            self.objection = f"{objection} ({Path(frame.filename).name}, line {frame.lineno})"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self.values += 0 if op.is_view else sum(output.numel() for output in _tensors(result))
        if self.objection is None:
            try:
                with torch._C.DisableTorchFunction():
                    self._follow(op, args, kwargs, result)
            except Untraceable as objection:
                self.object(str(objection))
            except (RuntimeError, LookupError, TypeError, AttributeError):
                self.object(f"calls {op.__name__} in a way that cannot be followed")
        return result

    def _follow(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        given, outputs = _tensors((args, kwargs)), _tensors(result)
        highest = self.highest(given)
        if torch.Tag.nondeterministic_seeded in op.tags:
            highest = max(highest, SHARED)
        if highest == CONSTANT or _only_views(op, given, outputs):
            return
        sized_by = given if torch.Tag.dynamic_output_shape in op.tags else []
        if op is torch.ops.aten.index.Tensor:
            sized_by = [index for index in given[1:] if index.itemsize == 1]  # only a mask
        if not outputs or self.highest(sized_by):
            raise Untraceable(_STEERS)
        found: Sequence[Tensor | int] = [SHARED] * len(outputs)
        if highest > SHARED:
            names = (argument.name for argument in op._schema.arguments)
            named = dict(zip(names, args, strict=False)) | kwargs
            found = output_labels(op, named, outputs, self.read)
        for output, label in zip(outputs, found, strict=True):
            self.write(output, label)
            if self._checksums is not None and highest > SHARED and output.is_floating_point():
                places = self.read(output).flatten().int().clamp_(max=len(self._checksums) - 1)
                bits = output.detach().float().view(torch.int32).flatten().long()
                # Squared, or one value rounded up would make up for another rounded down.
                self._checksums.index_add_(0, places, bits * bits)

    def highest(self, tensors: list[Tensor]) -> int:
        """CONSTANT, SHARED, or FIRST_ROW if their memory holds anything of a row."""
        known = (self._labels.get(tensor.untyped_storage(), CONSTANT) for tensor in tensors)
        return max((k if isinstance(k, int) else FIRST_ROW for k in known), default=CONSTANT)

    def read(self, tensor: Tensor) -> Tensor:
        known = self._labels.get(tensor.untyped_storage(), CONSTANT)
        if isinstance(known, int):
            return tensor.new_full((), known, dtype=torch.int16).expand(tensor.shape)
        if len(known) != _elements(tensor):
            raise Untraceable("reads a record's memory as another type")
        return known.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def write(self, tensor: Tensor, label: Tensor | int) -> None:
        storage = tensor.untyped_storage()
        known = self._labels.get(storage, CONSTANT)
        if isinstance(known, int):
            if isinstance(label, int):
                self._labels[storage] = max(known, label)
                return
            self._labels[storage] = label.new_full((_elements(tensor),), known)
        self.read(tensor)[...] = label


class _Readers(TorchFunctionMode):
    def __init__(self, labels: _Labels) -> None:
        super().__init__()
        self._labels = labels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, labels = kwargs or {}, getattr(func, "__name__", ""), self._labels
        if func is F.one_hot and kwargs.get("num_classes", (*args, -1)[1]) > 0:
            # Torch's own takes the whole batch's range, only to check it.
            classes = torch.arange(kwargs.get("num_classes") or args[1], device=args[0].device)
            return (args[0][..., None] == classes).long()
        if name in _READERS or name in _LIST_READERS:
            whole = name in _LIST_READERS and args and isinstance(args[0], Tensor)
            if labels.highest(_tensors((args[1:] if whole else args, kwargs))):
                labels.object(_STEERS)
        elif name == "register_hook":
            labels.object(_OWN_BACKWARD)
        return func(*args, **kwargs)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _elements(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def _only_views(op: Any, given: list[Tensor], outputs: list[Tensor]) -> bool:
    if op._schema.is_mutable:
        return torch.Tag.inplace_view in op.tags
    storages = [tensor.untyped_storage() for tensor in given]
    return bool(outputs) and all(output.untyped_storage() in storages for output in outputs)


def _has_python_backward(result: Tensor) -> bool:
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False
