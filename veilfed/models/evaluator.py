"""A model's outputs on records, such that no record can affect another's."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from dp.errors import DpError
from dp.sgd import preflight
from dp.sgd.batch import Batch
from dp.sgd.kernels import AlignedLinear
from dp.sgd.objective import Loss, Objective, seeded_torch
from veilfed.data.records import Inputs, shape_of
from veilfed.data.tasks import Task
from veilfed.errors import VeilfedError
from veilfed.models.forward import (
    as_tensor,
    as_tensors,
    chunk_rows,
    padded,
    row_count,
    rows_of,
    scores,
)
from veilfed.plan.user_code import describe_failure


class Evaluator:
    """A released score has its sensitivity only if each record is scored by itself.

    So the model passes the training preflight's checks in evaluation mode too, and runs one
    record at a time if it lets records meet. Random draws are turned off, since they would follow
    a row's position. A record on which the model raises gets NaN, since the error would tell of
    that record.
    """

    def __init__(self, model: nn.Module, loss: Loss, example: Batch, task: Task) -> None:
        self._objective = Objective(model.eval(), loss)
        self._example, self._task = example, task
        self._device = next(model.parameters()).device
        with seeded_torch(0, self._device), torch.no_grad(), preflight.shaken(model):
            probe = preflight.make_probe(example.to(self._device))
            try:
                with preflight.WithoutChance():
                    preflight.check_state(self._objective, probe)
                    preflight.check_memory(self._objective, probe)
                    self._objective.least_rows = preflight.least_rows(self._objective, probe)
                    mixes = preflight.mixes_records(self._objective, probe)
                    self._alone = mixes or self._draws(probe, training=False)
                self._has_chance = self._draws(probe, training=False)
                self.draws = self._has_chance or self._draws(probe, training=True)
            except DpError:
                raise
            except Exception as error:
                raise VeilfedError(
                    f"The model fails on made-up records in evaluation mode: "
                    f"{describe_failure(error)}."
                ) from error

    def outputs(self, inputs: Inputs) -> np.ndarray:
        def run(batch: Batch) -> Tensor:
            return scores(self._objective.outputs(batch), len(batch), self._task)

        return self._apply(run, inputs, np.zeros(row_count(inputs)), (self._task.outputs,))

    def losses(self, inputs: Inputs, targets: np.ndarray) -> np.ndarray:
        return self._apply(self._objective.losses, inputs, targets, ())

    def _draws(self, probe: Batch, training: bool) -> bool:
        """Whether the model uses torch's generator."""
        state = torch.cuda.get_rng_state if self._device.type == "cuda" else torch.get_rng_state
        before = state()
        self._objective.model.train(training)
        self._objective.outputs(probe)
        return not torch.equal(before, state())

    def _apply(
        self, run: Callable[[Batch], Tensor], inputs: Inputs, targets: np.ndarray, shape: tuple
    ) -> np.ndarray:
        self._check_shape(inputs)
        result = np.full((len(targets), *shape), np.nan, np.float32)
        size = self._objective.least_rows if self._alone else chunk_rows(inputs)

        def fill(start: int, stop: int) -> None:
            rows = padded(start, stop, size)
            batch = Batch(
                as_tensors(rows_of(inputs, rows), self._example.inputs),
                as_tensor(targets[rows], self._example.targets.dtype),
            )
            try:
                with self._steadied():
                    result[start:stop] = run(batch.to(self._device))[: stop - start].cpu().numpy()
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:
                if stop - start > 1:
                    fill(start, (start + stop) // 2)
                    fill((start + stop) // 2, stop)

        self._objective.model.eval()
        step = 1 if self._alone else size
        with torch.no_grad():
            for start in range(0, len(targets), step):
                fill(start, min(start + step, len(targets)))
        return result

    def _steadied(self) -> ExitStack:
        """Neither rounding nor chance may follow a row's position.

        Draws that cannot be turned off are the same for every record, as each runs alone.
        """
        stack = ExitStack()
        stack.enter_context(AlignedLinear())
        if self._has_chance:
            stack.enter_context(seeded_torch(0, self._device))
            stack.enter_context(preflight.WithoutChance())
        return stack

    def _check_shape(self, inputs: Inputs) -> None:
        """Inputs of another shape would fail record by record, and give nothing but NaN."""
        like = self._example.inputs
        if isinstance(like, Tensor) and like.is_floating_point():
            expected = tuple(like.shape[1:])
            if shape_of(inputs) != expected:
                raise VeilfedError(
                    f"The records have shape {shape_of(inputs)}, but the model takes {expected}."
                )
