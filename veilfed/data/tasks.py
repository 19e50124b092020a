"""Kinds of task. Each owns its per-record loss, its bounded score and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from veilfed.data.records import InputShape
from veilfed.errors import VeilfedError
from veilfed.plan.task import NO_LABEL, TaskPlan, Value

if TYPE_CHECKING:
    from torch import Tensor

# AUC sorts the test records once for each class.
MAX_AUC_CLASSES = 100
# A public range is mapped to [-SPAN, SPAN], which leaves most columns a deviation near 1.
SPAN = 2.0


class Task(ABC):
    """`outputs` arguments are the model's raw outputs, of shape (records, self.outputs)."""

    outputs: int
    chance: float
    """The score, averaged over groups, of a model that knows nothing."""
    group_count = 1

    def __init__(self, plan: TaskPlan) -> None:
        self.plan = plan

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

    @abstractmethod
    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Named columns in the label's own terms, one row a record."""


class Unlabelled(Task):
    """A table that is only studied. Targets are int64 zeros."""

    outputs, chance = 0, 0.0

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise VeilfedError(f"task: {NO_LABEL}")

    loss = score = metrics = predictions = _refuse


class Classification(Task):
    """Targets are int64 positions in the plan's classes."""

    def __init__(self, plan: TaskPlan) -> None:
        super().__init__(plan)
        self.classes = plan.classes or []
        self.outputs = len(self.classes)
        self.chance = 1 / self.outputs
        self.group_count = self.outputs if plan.has_few_classes else 1

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return -outputs.log_softmax(1).gather(1, targets.long().unsqueeze(1)).squeeze(1)

    def weights(self, targets: np.ndarray) -> np.ndarray | None:
        if self.plan.class_weights is None:
            return None
        return np.asarray(self.plan.class_weights, dtype=np.float32)[targets]

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (outputs.argmax(axis=1) == targets).astype(np.float64)

    def groups(self, targets: np.ndarray) -> np.ndarray:
        return targets if self.group_count > 1 else super().groups(targets)

    def chances(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(_log_softmax(outputs))

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        """The position of each record's answer among the classes."""
        if threshold := self.plan.decision_threshold:
            return (self.chances(outputs)[:, 1] >= threshold).astype(np.int64)
        if weights := self.plan.decision_weights:
            outputs = outputs + np.log(weights)
        return outputs.argmax(axis=1)

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        right, logs = self.decisions(outputs) == targets, _log_softmax(outputs)
        ranking = None
        if self.outputs == 2:
            ranking = auc(logs[:, 1] - logs[:, 0], targets == 1)
        elif self.outputs <= MAX_AUC_CLASSES:
            ranking = mean_auc(logs, targets[:, None] == np.arange(self.outputs))
        return {
            "accuracy": float(right.mean()),
            "balanced_accuracy": balanced_accuracy(right, targets),
            **({} if ranking is None else {"auc": ranking}),
            "loss": float(-logs[np.arange(len(targets)), targets].mean()),
        }

    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        chances = self.chances(outputs)
        return {
            "prediction": as_labels(self.classes)[self.decisions(outputs)],
            **{f"probability_{name}": chances[:, at] for at, name in enumerate(self.classes)},
        }


class Multilabel(Task):
    """Targets are float32 rows of 0 and 1, one column a class."""

    chance = 0.5

    def __init__(self, plan: TaskPlan) -> None:
        super().__init__(plan)
        self.classes = plan.classes or []
        self.outputs = len(self.classes)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs.logaddexp(outputs.new_zeros(())) - outputs * targets).sum(1)

    def weights(self, targets: np.ndarray) -> np.ndarray | None:
        """A record weighs as much as its heaviest class, or the lightest of all if it has none."""
        if self.plan.class_weights is None:
            return None
        weights = np.asarray(self.plan.class_weights, dtype=np.float32)
        return np.maximum((targets * weights).max(axis=1), weights.min())

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """A record's present and absent classes count equally, so "always no" earns little."""
        present = targets > 0.5
        right = (outputs > 0) == present
        sides = np.stack([present, ~present])
        counts = sides.sum(axis=2)
        shares = (sides & right).sum(axis=2) / np.maximum(counts, 1)
        return shares.sum(axis=0) / (counts > 0).sum(axis=0)

    def chances(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(-outputs.astype(np.float64), 0))

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        """A flag for each record and class."""
        threshold = self.plan.decision_threshold
        return self.chances(outputs) >= threshold if threshold else outputs > 0

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        present = targets > 0.5
        right = self.decisions(outputs) == present
        balanced = [balanced_accuracy(*pair) for pair in zip(right.T, present.T, strict=True)]
        ranking = mean_auc(outputs, present)
        return {
            "accuracy": float(right.mean()),
            "balanced_accuracy": float(np.mean(balanced)),
            **({} if ranking is None else {"auc": ranking}),
            "loss": float((np.logaddexp(outputs, 0) - outputs * targets).sum(axis=1).mean()),
        }

    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        chances, answers = self.chances(outputs), self.decisions(outputs)
        names = np.array([str(name) for name in self.classes], dtype=object)
        return {
            "prediction": np.array(["|".join(names[row]) for row in answers], dtype=object),
            **{f"probability_{name}": chances[:, at] for at, name in enumerate(names)},
        }


class Regression(Task):
    """Targets are float32, with the label's range mapped to [-SPAN, SPAN].

    They are stored unclamped, so that a narrow range cannot flatter the test error; the loss and
    the score clamp them.
    """

    outputs = 1
    # What predicting the middle of the range earns on labels spread evenly over it.
    chance = 0.25

    def __init__(self, plan: TaskPlan) -> None:
        super().__init__(plan)
        assert plan.range is not None
        low, high = plan.range
        self.middle, self.unit = low / 2 + high / 2, (high - low) / (2 * SPAN)

    def scaled(self, labels: np.ndarray) -> np.ndarray:
        return (
            ((labels.astype(np.float64) - self.middle) / self.unit)
            .clip(-1e30, 1e30)
            .astype(np.float32)
        )

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs.reshape(targets.shape) - targets.clamp(-SPAN, SPAN)).square() / 2

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """1 for an exact prediction, falling to 0 at an error of a quarter of the range."""
        errors = np.abs(_clamped(outputs) - targets.clip(-SPAN, SPAN))
        return np.fmax(1 - errors / (SPAN / 2), 0)

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        errors = _clamped(outputs) - targets
        squared, variance = float(np.mean(errors**2)), float(np.var(targets, dtype=np.float64))
        return {
            "mse": squared * self.unit * self.unit,
            "mae": float(np.abs(errors).mean()) * self.unit,
            **({"relative_mse": squared / variance} if variance else {}),
        }

    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"prediction": _clamped(outputs) * self.unit + self.middle}


def as_labels(classes: Sequence[Value]) -> np.ndarray:
    """Numbers and flags get numpy's own type. Text, and a mix of types, stay objects."""
    types = set(map(type, classes))
    return np.array(classes, dtype=None if len(types) == 1 and str not in types else object)


def _clamped(outputs: np.ndarray) -> np.ndarray:
    return outputs.reshape(-1).astype(np.float64).clip(-SPAN, SPAN)


def _log_softmax(outputs: np.ndarray) -> np.ndarray:
    shifted = outputs.astype(np.float64) - outputs.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def task_for(plan: TaskPlan) -> Task:
    if not plan.has_label:
        return Unlabelled(plan)
    kinds = {"classification": Classification, "multilabel": Multilabel, "regression": Regression}
    return kinds[plan.kind](plan)  # type: ignore[abstract]


# In numpy, because scikit-learn takes a second to import.
def auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """The chance that a positive outranks a negative, ties counting half; None without both."""
    positives, negatives = scores[positive], np.sort(scores[~positive])
    if not len(positives) or not len(negatives):
        return None
    below = np.searchsorted(negatives, positives, side="left").sum()
    below_or_tied = np.searchsorted(negatives, positives, side="right").sum()
    return float((below + below_or_tied) / (2 * len(positives) * len(negatives)))


def mean_auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """The mean AUC of the columns that have one."""
    each = [auc(*pair) for pair in zip(scores.T, positive.T, strict=True)]
    known = [value for value in each if value is not None]
    return float(np.mean(known)) if known else None


def balanced_accuracy(right: np.ndarray, classes: np.ndarray) -> float:
    """The mean of the accuracies within each class that occurs."""
    counts = np.bincount(classes)
    return float(np.mean(np.bincount(classes, weights=right)[counts > 0] / counts[counts > 0]))
