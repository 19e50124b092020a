"""Between numpy records and a model: types, chunks and the shape of outputs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dp.sgd.batch import Inputs as Tensors
from veilfed.data.records import Inputs, map_inputs
from veilfed.data.tasks import Task

# Rows go through a model in chunks of about this many input values, within these row counts.
CHUNK_VALUES = 1 << 16
LEAST_ROWS, MOST_ROWS = 32, 512
CHUNK_COMPUTED_VALUES, FEWEST_ROWS = 1 << 23, 8
DTYPES = {torch.float32: np.float32, torch.int64: np.int64, torch.bool: np.bool_}


def call(model: nn.Module, inputs: Tensors) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def scores(outputs: Any, rows: int, task: Task) -> Tensor:
    """A model's outputs in the task's shape. Raises ValueError with what they were instead."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        outputs = outputs["logits"]
    elif isinstance(outputs, tuple | list) and outputs:
        outputs = outputs[0]
    if not isinstance(outputs, Tensor):
        raise ValueError(f"a {type(outputs).__name__}")
    outputs = outputs.float()
    wanted = (rows, *task.output_shape)
    if outputs.dim() == len(wanted) and all(
        side in (None, found) for side, found in zip(wanted, outputs.shape, strict=True)
    ):
        return outputs
    if task.plan.is_dense:
        if task.outputs == 2 and outputs.shape == (rows, 1, *wanted[2:]):
            return torch.cat([torch.zeros_like(outputs), outputs], 1)
        raise ValueError(f"shape {tuple(outputs.shape)}")
    # Rows must stay first, but a bare `squeeze()` takes that axis from a single row.
    if rows == 1 or outputs.shape[:1] == (rows,):
        if outputs.numel() == rows * task.outputs:
            return outputs.reshape(rows, -1)
        if outputs.numel() == rows and task.plan.kind == "classification" and task.outputs == 2:
            return F.pad(outputs.reshape(rows, 1), (1, 0))  # one logit, for the second class
    raise ValueError(f"shape {tuple(outputs.shape)}")


def summary(task: Task, outputs: Any, targets: Tensor) -> Tensor:
    return torch.cat(task.summary(scores(outputs, len(targets), task), targets), 1)


def task_loss(task: Task, outputs: Any, targets: Tensor) -> Tensor:
    return task.loss(scores(outputs, len(targets), task), targets)


def as_tensors(inputs: Inputs, like: Tensors) -> Tensors:
    """With the types of `like`. Bytes that become floats are scaled to [0, 1]."""
    if isinstance(inputs, dict):
        assert isinstance(like, dict)
        return {name: as_tensor(array, like[name].dtype) for name, array in inputs.items()}
    assert isinstance(like, Tensor)
    return as_tensor(inputs, like.dtype)


def as_tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(np.require(array, DTYPES[dtype], ["C", "W"]))
    return tensor.div_(255) if array.dtype == np.uint8 and dtype == torch.float32 else tensor


def row_count(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)


def chunk_rows(inputs: Inputs | Tensors) -> int:
    """How many rows to run at once, so that a model's activations stay small: a power of two."""
    rows = CHUNK_VALUES // values_a_row(inputs)
    return 1 << (min(max(rows, LEAST_ROWS), MOST_ROWS).bit_length() - 1)


def values_a_row(inputs: Inputs | Tensors) -> int:
    arrays = inputs.values() if isinstance(inputs, dict) else [inputs]
    return sum(math.prod(array.shape[1:]) for array in arrays)


def light_rows(computed: int) -> int:
    """The most rows for which a padded chunk is cheap, by the values that a model computes."""
    return 1 << (max(CHUNK_COMPUTED_VALUES // max(computed, 1), FEWEST_ROWS).bit_length() - 1)


def rows_of(inputs: Inputs, rows: slice | np.ndarray) -> Inputs:
    return map_inputs(lambda array: array[rows], inputs)
