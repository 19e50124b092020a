"""Make a simulated site's labels wrong, or its features different."""

from dataclasses import replace

import numpy as np

from veilfed.data.records import Records, map_inputs
from veilfed.data.tasks import SPAN
from veilfed.errors import VeilfedError
from veilfed.plan.simulation import Altered
from veilfed.plan.task import TaskPlan
from veilfed.simulation.dealing import numeric_inputs

# What "offset" adds: about one deviation of a table's feature, or a quarter of the grey scale.
FEATURE_OFFSET = 1.0
PIXEL_OFFSET = 64


def alter(records: Records, task: TaskPlan, altered: Altered, rng: np.random.Generator) -> Records:
    """A copy of the records in which a share of the rows is changed."""
    rows = rng.random(len(records)) < altered.share
    if altered.kind.endswith("_labels"):
        if task.kind == "next-token":
            raise VeilfedError("A text is its own label, so its labels cannot be altered.")
        targets = np.array(records.targets)
        change = _random_labels if altered.kind == "random_labels" else _shifted_labels
        targets[rows] = change(targets[rows], task, rng)
        return replace(records, targets=targets)
    original = numeric_inputs(records, f'altered.kind = "{altered.kind}"')
    changed = np.array(original)
    changed[rows] = _other_features(changed[rows], altered.kind)
    inputs = map_inputs(lambda array: changed if array is original else array, records.inputs)
    return replace(records, inputs=inputs)


def _random_labels(targets: np.ndarray, task: TaskPlan, rng: np.random.Generator) -> np.ndarray:
    if task.kind == "regression":
        return rng.uniform(-SPAN, SPAN, targets.shape)
    if task.kind == "survival":
        return rng.permuted(targets, axis=0)
    return rng.integers(
        2 if task.kind == "multilabel" else len(task.classes or []), size=targets.shape
    )


def _shifted_labels(targets: np.ndarray, task: TaskPlan, _: np.random.Generator) -> np.ndarray:
    """Each class becomes the next; a numeric label is mirrored within its range.

    Events and censored records change places.
    """
    if task.kind == "survival":
        return np.column_stack([targets[:, 0], 1 - targets[:, 1]])
    if task.kind == "regression":
        return -targets
    if task.kind == "multilabel":
        return np.roll(targets, 1, axis=1)
    return (targets + 1) % len(task.classes or [])


def _other_features(inputs: np.ndarray, kind: str) -> np.ndarray:
    pixels = inputs.dtype == np.uint8
    if kind == "inverted":
        return 255 - inputs if pixels else -inputs
    if kind == "offset":
        return (
            np.minimum(inputs, 255 - PIXEL_OFFSET) + PIXEL_OFFSET
            if pixels
            else inputs + FEATURE_OFFSET
        )
    square = inputs.ndim > 2 and inputs.shape[-1] == inputs.shape[-2]
    return inputs.swapaxes(-1, -2) if square else inputs[..., ::-1]
