"""Counting behind the Learner interface, so that it takes the same way out as a gradient does."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import safetensors.numpy

from veilfed.agreement.files import write_atomically
from veilfed.data.records import Inputs, Records
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models.layout import TensorSlot
from veilfed.plan.as_study import model_task
from veilfed.plan.plan import Plan
from veilfed.workloads.studies.evaluation import ClassifierTally, RegressorTally
from veilfed.workloads.studies.statistics import ColumnTally, category_reader
from veilfed.workloads.studies.tally import Tally

FORMAT = {"veilfed_counts": "1"}


def tally_for(plan: Plan) -> Tally:
    if plan.evaluation:
        kind = RegressorTally if plan.task.kind == "regression" else ClassifierTally
        return kind(plan.task, plan.evaluation)
    assert plan.statistics
    return ColumnTally(plan.task, plan.statistics)


class CountingLearner:
    """Its "model" is the tables in units of their sensitivity, then the number of sites summed."""

    is_random, engine = False, None

    def __init__(self, plan: Plan, deployed: bool = False) -> None:
        self._plan, self._tally = plan, tally_for(plan)
        size = self._tally.size
        self.layout = (
            TensorSlot("counts", (size,), 0, size),
            TensorSlot("sites", (1,), size, size + 1),
        )
        self.notes: list[str] = []
        self.has_features = plan.evaluation is not None
        if plan.evaluation:
            from veilfed.models.learner import TorchLearner

            # No gradient is taken, so the checks that private training needs can be left out.
            evaluated = plan.with_values("privacy", enabled=False)
            evaluated = evaluated.with_values("training", engine="tuned")
            evaluated = evaluated.model_copy(update={"task": model_task(plan)})
            self._model = TorchLearner(evaluated, 0, rows_a_round=0 if deployed else None)
            self.notes = self._model.notes

    def copy(self) -> Self:
        return copy.copy(self)

    def start(self) -> np.ndarray:
        return np.zeros(self._tally.size + 1, np.float32)

    def example(self) -> Records:
        task, shape = self._plan.task, task_for(self._plan.task).input_shape
        shapes = shape if isinstance(shape, dict) else {"": shape}
        inputs = {name: np.ones((1, *each), np.float32) for name, each in shapes.items()}
        targets = np.zeros((1, len(task.classes or [])) if task.kind == "multilabel" else 1, int)
        return Records(inputs.get("", inputs), targets)

    def sketch(self) -> list[float]:
        return []

    def prepare(self, records: Records) -> Records:
        """For an evaluation, replace each row's inputs by the model's outputs and its subgroup."""
        asked, task = self._plan.evaluation, self._plan.task
        if asked is None or not len(records):
            return records
        group = (
            category_reader(task, asked.by)(records) if asked.by else np.zeros(len(records), int)
        )
        if asked.by and asked.categories:
            inputs = _without_last_features(records.inputs, task.columns[asked.by].width)
            records = Records(inputs, records.targets, records.persons)
        outputs = self._model.outputs(self._model.start(), self._model.prepare(records))
        return Records({"outputs": outputs, "group": group}, records.targets, records.persons)

    def gradient_sum(
        self, at: np.ndarray, records: Records, clip: float | None, seed: int
    ) -> np.ndarray:
        """One unit moves this by at most 1, which is the clip of every plan that counts."""
        if clip not in (None, 1.0):
            raise VeilfedError(f"A plan that counts has privacy.clip = 1, not {clip}.")
        with np.errstate(all="ignore"):
            return np.append(self._tally.count(records) / self._tally.sensitivity, 0.0)

    def save(self, at: np.ndarray, path: Path, metadata: Mapping[str, str] | None = None) -> None:
        counts = at[:-1].astype(np.float64) * self._tally.sensitivity
        tensors = {"counts": counts, "sites": at[-1:].astype(np.int64)}
        write_atomically(path, safetensors.numpy.save(tensors, FORMAT | dict(metadata or {})))

    def _no_model(self, *arguments: Any) -> NoReturn:
        raise VeilfedError("A plan with [statistics] or [evaluation] trains no model.")

    outputs = losses = backpropagate = _no_model


def _without_last_features(inputs: Inputs, width: int) -> Inputs:
    if not isinstance(inputs, dict):
        return inputs[:, :-width]
    rest = inputs | {"features": inputs["features"][:, :-width]}
    rest = {name: array for name, array in rest.items() if array.shape[1]}
    return rest if len(rest) > 1 else next(iter(rest.values()))
