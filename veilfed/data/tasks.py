"""The tasks with a few labels a record, and the choice among all kinds of task."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from veilfed.data.dense_tasks import NextToken, Segmentation
from veilfed.data.metrics import (
    at_threshold,
    balanced_accuracy,
    calibration_groups,
    calibration_slope,
    concordance,
    ranking,
    rate_by,
    sigmoid,
)
from veilfed.data.task_base import Mean, Task
from veilfed.errors import VeilfedError
from veilfed.plan.task import NO_LABEL, TaskPlan, Value, written

if TYPE_CHECKING:
    from torch import Tensor

# AUC sorts the test records once for each class.
MAX_AUC_CLASSES = 100
# A public range is mapped to [-SPAN, SPAN], which leaves most columns a deviation near 1.
SPAN = 2.0
# Outputs of zero mean this hazard, summed up to a survival task's last time.
PRIOR_HAZARD = 0.3
# An interval's own output counts this much, so hazards stay nearly proportional unless much data
# says otherwise, and the noise in those weights does less harm.
OWN_SCALE = 0.5


class Unlabelled(Task):
    """A table that is only studied. Targets are int64 zeros."""

    outputs, chance = 0, 0.0

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise VeilfedError(f"task: {NO_LABEL}")

    loss = score = metrics = predictions = made_up_targets = _refuse


class Classification(Task):
    """Targets are int64 positions in the plan's classes."""

    def __init__(self, plan: TaskPlan) -> None:
        super().__init__(plan)
        self.classes = plan.classes or []
        self.outputs = len(self.classes)
        self.chance = 1 / self.outputs
        self.group_count = self.outputs if plan.has_few_classes else 1

    def made_up_targets(self, rows: int) -> np.ndarray:
        return np.arange(rows, dtype=np.int64) % self.outputs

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
        answers, logs = self.decisions(outputs), _log_softmax(outputs)
        right, present = answers == targets, targets[:, None] == np.arange(self.outputs)
        found = {
            "accuracy": float(right.mean()),
            "balanced_accuracy": balanced_accuracy(right, targets),
        }
        if self.outputs == 2:
            found |= _yes_or_no(logs[:, 1:] - logs[:, :1], present[:, 1:], answers[:, None] == 1)
        elif self.outputs <= MAX_AUC_CLASSES:
            chances = np.exp(logs)
            found |= ranking(logs, present)
            found["brier"] = float(np.square(chances - present).sum(axis=1).mean())
            found |= calibration_slope(logs - np.log((1 - chances).clip(min=1e-15)), present)
        return found | {"loss": float(-logs[present].mean())}

    def calibration(self, outputs: np.ndarray, targets: np.ndarray) -> list[dict[str, float]]:
        classes = np.arange(self.outputs == 2, self.outputs)
        if len(classes) > MAX_AUC_CLASSES:
            return []
        return calibration_groups(self.chances(outputs)[:, classes], targets[:, None] == classes)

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

    def made_up_targets(self, rows: int) -> np.ndarray:
        return ((np.arange(rows)[:, None] + np.arange(self.outputs)) % 2).astype(np.float32)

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
        return sigmoid(outputs.astype(np.float64))

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        """A flag for each record and class."""
        if threshold := self.plan.decision_threshold:
            return self.chances(outputs) >= threshold
        weights = np.array(self.plan.decision_weights or [1])
        return outputs + np.log(weights / weights.min()) > 0

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        present, answers = targets > 0.5, self.decisions(outputs)
        right = answers == present
        balanced = [balanced_accuracy(*pair) for pair in zip(right.T, present.T, strict=True)]
        return {
            "accuracy": float(right.mean()),
            "balanced_accuracy": float(np.mean(balanced)),
            **_yes_or_no(outputs.astype(np.float64), present, answers),
            "loss": float((np.logaddexp(outputs, 0) - outputs * targets).sum(axis=1).mean()),
        }

    def calibration(self, outputs: np.ndarray, targets: np.ndarray) -> list[dict[str, float]]:
        return calibration_groups(self.chances(outputs), targets > 0.5)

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

    def made_up_targets(self, rows: int) -> np.ndarray:
        return np.linspace(-1, 1, rows, dtype=np.float32)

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


class SeveralTargets(Task):
    """Targets are float32 rows, with a column as a `Regression` has it for each of the ranges."""

    chance = Regression.chance

    def __init__(self, plan: TaskPlan) -> None:
        super().__init__(plan)
        self._each = {name: Regression(own) for name, own in plan.each_target().items()}
        self.outputs = len(self._each)
        for name, task in self._each.items():
            span = 2 * SPAN * task.unit
            self.means |= {f"{name}_mse": span * span, f"{name}_mae": span}

    def made_up_targets(self, rows: int) -> np.ndarray:
        return np.linspace(-1, 1, rows * self.outputs, dtype=np.float32).reshape(rows, -1)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs - targets.clamp(-SPAN, SPAN)).square().mean(1) / 2

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        columns = zip(self._each.values(), outputs.T, targets.T, strict=True)
        return np.mean([task.score(*pair) for task, *pair in columns], axis=0)

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        columns = zip(self._each.items(), outputs.T, targets.T, strict=True)
        each = {name: task.metrics(*pair) for (name, task), *pair in columns}
        relative = [own["relative_mse"] for own in each.values() if "relative_mse" in own]
        found = {"relative_mse": float(np.mean(relative))} if relative else {}
        return found | {f"{name}_{key}": each[name][key] for name in each for key in ("mse", "mae")}

    def bounded(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Mean]:
        errors = (outputs.clip(-SPAN, SPAN) - targets.clip(-SPAN, SPAN)) / (2 * SPAN)
        return (Mean(np.abs(own) ** power) for own in errors.T for power in (2, 1))

    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {
            f"prediction_{name}": task.predictions(own)["prediction"]
            for (name, task), own in zip(self._each.items(), outputs.T, strict=True)
        }


class Survival(Task):
    """Targets are float32 rows of a time and a flag for the event.

    Each interval has a chance of the event, given none before, and a constant hazard within it
    (Kvamme and Borgan's PC-Hazard). So a record's loss depends on no other, unlike Cox's. The first
    output moves the log-odds of all intervals together, and each later one those of its own.
    """

    chance, group_count = 0.5, 2

    def __init__(self, plan: TaskPlan) -> None:
        super().__init__(plan)
        assert plan.times
        self.times = plan.times
        self.outputs = 1 + len(self.times)
        edges = np.array([0, *self.times])
        self._starts, self._widths = edges[:-1], np.diff(edges)
        self._prior = np.log(np.expm1(PRIOR_HAZARD * self._widths / edges[-1]))
        # As targets hold it, so that an event at the very end is in time.
        self.horizon = float(np.float32(edges[-1]))

    def made_up_targets(self, rows: int) -> np.ndarray:
        times = np.linspace(0.1, 1.1, rows) * self.times[-1]
        return np.column_stack([times, np.arange(1, rows + 1) % 2]).astype(np.float32)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        prior, starts, widths = map(outputs.new_tensor, (self._prior, self._starts, self._widths))
        logits = outputs[:, :1] + OWN_SCALE * outputs[:, 1:] + prior
        hazards, times = logits.logaddexp(logits.new_zeros(())), targets[:, :1]
        lived = ((times - starts) / widths).clamp(0, 1)
        reached = (times <= outputs.new_tensor(self.times)).float()
        happened = (reached.cumsum(1) == 1) * targets[:, 1:]
        return (lived * hazards - happened * (hazards + 1e-12).log()).sum(1)

    def hazards(self, outputs: np.ndarray) -> np.ndarray:
        """Each record's hazard, summed over each interval."""
        outputs = outputs.astype(np.float64)
        return np.logaddexp(outputs[:, :1] + OWN_SCALE * outputs[:, 1:] + self._prior, 0)

    def risks(self, outputs: np.ndarray) -> np.ndarray:
        """The chance of the event by the last of the times."""
        return -np.expm1(-self.hazards(outputs).sum(axis=1))

    def lived(self, targets: np.ndarray) -> np.ndarray:
        """The share of each interval for which a record was followed."""
        return ((targets[:, :1] - self._starts) / self._widths).clip(0, 1)

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The chance given to what was seen. Records with and without an event count equally."""
        risks = self.risks(outputs)
        return np.nan_to_num(np.where(self.groups(targets), risks, 1 - risks))

    def groups(self, targets: np.ndarray) -> np.ndarray:
        return ((targets[:, 1] > 0.5) & (targets[:, 0] <= self.horizon)).astype(np.int64)

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        hazards, times, events = self.hazards(outputs), targets[:, 0], targets[:, 1] > 0.5
        index = concordance(hazards.sum(axis=1), times, events)
        rows = np.flatnonzero(self.groups(targets))
        at_event = hazards[rows, np.searchsorted(np.array(self.times, np.float32), times[rows])]
        total = (self.lived(targets) * hazards).sum() - np.log(at_event + 1e-12).sum()
        return {
            **({"c_index": index} if index is not None and np.isfinite(total) else {}),
            "mean_risk": float(self.risks(outputs).mean()),
            "observed_rate": rate_by(self.horizon, times, events),
            "loss": float(total / len(targets)),
        }

    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        chances = np.exp(-self.hazards(outputs).cumsum(axis=1))
        return {
            "prediction": self.risks(outputs),
            **{f"survival_{written(end)}": chances[:, at] for at, end in enumerate(self.times)},
        }


def _yes_or_no(logits: np.ndarray, present: np.ndarray, answers: np.ndarray) -> dict[str, float]:
    """With one column for each outcome. Only the ranking is not pooled over them."""
    chances = sigmoid(logits)
    return {
        **ranking(logits, present),
        "brier": float(np.square(chances - present).mean()),
        "mean_risk": float(chances.mean()),
        "observed_rate": float(present.mean()),
        **calibration_slope(logits, present),
        **at_threshold(answers, present),
    }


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
    kinds = {
        "classification": Classification,
        "multilabel": Multilabel,
        "regression": SeveralTargets if plan.ranges else Regression,
        "survival": Survival,
        "segmentation": Segmentation,
        "next-token": NextToken,
    }
    return kinds[plan.kind](plan)
