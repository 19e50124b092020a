"""What every kind of task gives: a per-record loss, a bounded score and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from veilfed.data.records import InputShape
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

if TYPE_CHECKING:
    from torch import Tensor


class Mean(NamedTuple):
    """A metric that is a weighted mean. Each record's value and weight lie from 0 to 1."""

    values: np.ndarray
    weights: np.ndarray | float = 1.0


class Task(ABC):
    """Tensors of `outputs` are the model's own. Arrays of them are what `summary` keeps."""

    outputs: int
    chance: float
    """The score, averaged over groups, of a model that knows nothing."""
    group_count = 1

    def __init__(self, plan: TaskPlan) -> None:
        self.plan = plan
        # The names of the metrics that `bounded` gives, each with what a value of 1 stands for.
        self.means: dict[str, float] = {}

    @property
    def output_shape(self) -> tuple[int | None, ...]:
        """Of one record. None stands for any length."""
        return (self.outputs,)

    @property
    def width(self) -> int:
        """Of a record's summary."""
        return self.outputs

    def summary(self, outputs: "Tensor", targets: "Tensor") -> "list[Tensor]":
        """What scores and metrics need of each record alone: blocks of `width` columns in all."""
        return [outputs]

    def for_prediction(self) -> "Task":
        """The task whose summary `predictions` takes."""
        return self

    @abstractmethod
    def made_up_targets(self, rows: int) -> np.ndarray: ...

    def bounded(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Mean]:
        """For an evaluation under privacy: each of the `means`."""
        return iter(())

    @property
    def input_shape(self) -> InputShape:
        """The shape of one record's inputs, or one shape for each named input."""
        if not self.plan.columns:
            if self.plan.shape is None:
                raise VeilfedError(
                    "The plan does not say what a record looks like. Under [task], list a table's "
                    "columns, or give the shape of one array record, such as shape = [1, 28, 28]."
                )
            return self.plan.shape
        width = sum(column.width for column in self.plan.columns.values())
        text = self.plan.text_column
        if text is None:
            return (width,)
        if text.tokenizer is None and not width:
            return (text.length,)
        names = ["input_ids", "attention_mask"] if text.tokenizer else ["tokens"]
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, (text.length,))
        return shapes | {"features": (width,)} if width else shapes

    @abstractmethod
    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """One loss a record, shape (records,)."""

    def weights(self, targets: np.ndarray) -> np.ndarray | None:
        """Each record's public weight, at most 1, which applies after clipping."""
        return None

    @abstractmethod
    def score(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """One score a record, in [0, 1] whatever the outputs hold: privacy rests on that bound."""

    def groups(self, targets: np.ndarray) -> np.ndarray:
        """The group in which each record's score is counted."""
        return np.zeros(len(targets), dtype=np.int64)

    @abstractmethod
    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Test metrics, the headline one first."""

    def finite_metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Whatever the outputs hold, these can be written as JSON."""
        with np.errstate(all="ignore"):
            metrics = self.metrics(outputs, targets)
        return {name: value for name, value in metrics.items() if np.isfinite(value)}

    def calibration(self, outputs: np.ndarray, targets: np.ndarray) -> list[dict[str, float]]:
        """The points of a calibration plot, if the task predicts chances."""
        return []

    @abstractmethod
    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Named columns in the label's own terms, one row a record."""
