"""The tasks with a label for each pixel or token. Of their large outputs, only sums are kept."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from veilfed.data.records import Inputs
from veilfed.data.stored_rows import blocks
from veilfed.data.task_base import Mean, Task
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

if TYPE_CHECKING:
    from torch import Tensor

NO_TOKEN = -1
# An evaluation counts a text's loss up to this. Guessing among 160,000 tokens has as much.
MOST_TOKEN_LOSS = 12.0


def mask_shape(shape: object) -> tuple[int, ...]:
    """An image's, without its channels."""
    if not (isinstance(shape, tuple) and len(shape) >= 2):
        raise VeilfedError(
            f"Segmentation takes images of the shape [channels, height, width], and a record has "
            f"the shape {shape}."
        )
    return shape[1:] if len(shape) > 2 else shape


class Segmentation(Task):
    """Targets are uint8 masks of positions in the classes, of which the first is the background.

    A summary holds, for each other class, the pixels that mask and answer share; then the two's
    pixels together; and last the loss.
    """

    chance, group_count = 0.5, 2

    def __init__(self, plan: TaskPlan) -> None:
        super().__init__(plan)
        self.classes = plan.classes or []
        self.outputs = len(self.classes)
        self._names = (
            [f"{name}_dice" for name in self.classes[1:]] if self.outputs > 2 else ["dice"]
        )
        self.means = dict.fromkeys(self._names, 1.0)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.outputs, *mask_shape(self.input_shape))

    @property
    def width(self) -> int:
        return 2 * self.outputs - 1

    def for_prediction(self) -> Task:
        return _Masks(self.plan)

    def made_up_targets(self, rows: int) -> np.ndarray:
        shape = (rows, *self.output_shape[1:])
        return np.indices(shape, np.int64).sum(axis=0) % self.outputs

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Cross-entropy, plus one less the soft Dice of each class that the mask has.

        The Dice of an absent class would teach the model never to give a rare one.
        """
        logs, truths = outputs.flatten(2).log_softmax(1), self._flags(targets).float()
        chances, own = logs[:, 1:].exp(), truths[:, 1:]
        misses = 1 - 2 * (chances * own).sum(2) / ((chances + own).sum(2) + 1)
        return (misses * own.amax(2)).mean(1) - (logs * truths).sum(1).mean(1)

    def summary(self, outputs: "Tensor", targets: "Tensor") -> "list[Tensor]":
        answers, truths = (self._flags(each)[:, 1:] for each in (likeliest(outputs), targets))
        shared, both = (answers & truths).sum(2), answers.sum(2) + truths.sum(2)
        return [shared, both, self.loss(outputs, targets)[:, None]]

    def _flags(self, masks: "Tensor") -> "Tensor":
        return masks.flatten(1)[:, None] == masks.new_tensor(range(self.outputs))[:, None]

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Dice over all classes. Where mask and answer are both empty, it is 1."""
        shared, both = (part.sum(axis=1) for part in self._counts(outputs))
        return np.where(both == 0, 1, _dice(shared, both))

    def groups(self, targets: np.ndarray) -> np.ndarray:
        """Images with and without a structure count equally, so "nothing here" earns half."""
        flags = [block.any(axis=tuple(range(1, block.ndim))) for block in blocks(targets)]
        return np.concatenate(flags).astype(np.int64)

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        shared, both = self._counts(outputs)
        each = {
            name: float(values.sum() / np.sum(weights))
            for name, (values, weights) in zip(
                self._names, self.bounded(outputs, targets), strict=True
            )
        }
        seen = both.sum(axis=0) > 0
        pooled = _dice(shared.sum(axis=0), both.sum(axis=0))
        return {
            "dice": float(np.array(list(each.values()))[seen].sum() / seen.sum()),
            "pooled_dice": float(pooled.sum() / seen.sum()),
            **each,
            "loss": float(outputs[:, -1].mean()),
        }

    def bounded(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Mean]:
        """A class's Dice counts in the images whose mask or answer has that class."""
        shared, both = self._counts(outputs)
        return (Mean(_dice(a, b), b > 0) for a, b in zip(shared.T, both.T, strict=True))

    def _counts(self, outputs: np.ndarray) -> list[np.ndarray]:
        return np.split(outputs[:, :-1].astype(np.float64), 2, axis=1)

    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        masks = outputs.astype(np.uint8).reshape(-1, *self.output_shape[1:])
        values = mask_values(self.plan)
        return {
            "prediction": masks if values == list(range(self.outputs)) else _smallest(values)[masks]
        }


class _Masks(Segmentation):
    @property
    def width(self) -> int:
        return int(np.prod(self.output_shape[1:]))

    def summary(self, outputs: "Tensor", targets: "Tensor") -> "list[Tensor]":
        # Outputs that are not finite must not pass for a mask.
        return [likeliest(outputs).flatten(1) + 0 * outputs.flatten(1).sum(1, keepdim=True)]


def likeliest(outputs: "Tensor") -> "Tensor":
    return outputs.max(1).indices  # many times faster than argmax, over an axis that is not last


def mask_values(task: TaskPlan) -> list[float]:
    """What a mask holds for each class: its own number, or its position if classes have names."""
    classes = task.classes or []
    numbers = [each for each in classes if not isinstance(each, str)]
    return list(numbers if len(numbers) == len(classes) else range(len(classes)))


def _smallest(values: list[float]) -> np.ndarray:
    given = np.array(values)
    return given.astype(np.uint8 if (given % 256 // 1 == given).all() else np.float32)


def _dice(shared: np.ndarray, both: np.ndarray) -> np.ndarray:
    return np.nan_to_num(2 * shared / np.maximum(both, 1)).clip(0, 1)


class NextToken(Task):
    """Targets are int64 rows with the token that follows each place, or NO_TOKEN.

    A summary holds how many tokens follow, how many were the likeliest, and their mean loss.
    """

    outputs, chance = 0, 0.0

    def __init__(self, plan: TaskPlan) -> None:
        super().__init__(plan)
        self._length = plan.text_column.length if plan.text_column else 1
        self.means = {"loss": MOST_TOKEN_LOSS, "accuracy": 1.0}

    @property
    def output_shape(self) -> tuple[int | None, ...]:
        return self._length, None

    @property
    def width(self) -> int:
        return 3

    def made_up_targets(self, rows: int) -> np.ndarray:
        return np.indices((rows, self._length), np.int64).sum(axis=0) % 3 - 1

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """The mean over a text's own tokens, so a long text weighs no more than a short one."""
        follows = targets != NO_TOKEN
        logs = outputs.log_softmax(2).gather(2, targets.clamp(min=0)[..., None])[..., 0]
        return -(logs * follows).sum(1) / follows.sum(1).clamp(min=1)

    def summary(self, outputs: "Tensor", targets: "Tensor") -> "list[Tensor]":
        counts = (targets != NO_TOKEN).sum(1), (outputs.argmax(2) == targets).sum(1)
        return [column[:, None] for column in (*counts, self.loss(outputs, targets))]

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.nan_to_num(outputs[:, 1] / np.maximum(outputs[:, 0], 1)).clip(0, 1)

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        tokens, right, losses = outputs.astype(np.float64).T
        loss = (tokens * losses).sum() / tokens.sum()
        accuracy = right.sum() / tokens.sum()
        return {"perplexity": float(np.exp(loss)), "accuracy": float(accuracy), "loss": float(loss)}

    def bounded(self, outputs: np.ndarray, targets: np.ndarray) -> Iterator[Mean]:
        weights = outputs[:, 0] / self._length
        yield Mean(outputs[:, 2] / MOST_TOKEN_LOSS, weights)
        yield Mean(self.score(outputs, targets), weights)

    def predictions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        tokens, _, losses = outputs.astype(np.float64).T
        return {
            "perplexity": np.where(tokens, np.exp(losses), np.nan),
            "tokens": tokens.astype(int),
        }


def next_tokens(task: TaskPlan, inputs: Inputs) -> np.ndarray | None:
    """The targets of a text that is its own label. Other records have none of their own."""
    if task.kind != "next-token" or not task.text_column:
        return None
    tokens, there = (cast(dict, inputs)[name] for name in ("input_ids", "attention_mask"))
    following = np.where(there[:, :-1] & there[:, 1:], tokens[:, 1:], NO_TOKEN)
    return np.pad(following, [(0, 0), (0, 1)], constant_values=NO_TOKEN)
