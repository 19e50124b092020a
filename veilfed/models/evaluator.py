"""A model's outputs on records, such that no record can affect another's."""

from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from dp.errors import DpError
from dp.sgd import preflight
from dp.sgd.batch import Batch, Chunk
from dp.sgd.chunk_sizes import MADE_UP_ROWS, ChunkSizes
from dp.sgd.gradients import checksums
from dp.sgd.kernels import AlignedLinear
from dp.sgd.objective import Loss, Objective, seeded_torch, stop_if_out_of_memory
from dp.sgd.tracing import trace
from veilfed.data.records import Inputs, shape_of
from veilfed.data.tasks import Task
from veilfed.errors import VeilfedError
from veilfed.models.forward import (
    FEWEST_ROWS,
    LEAST_ROWS,
    as_tensor,
    as_tensors,
    chunk_rows,
    light_rows,
    row_count,
    rows_of,
    summary,
)
from veilfed.plan.user_code import describe_failure


class Evaluator:
    """A released score has its sensitivity only if each record is scored by itself.

    So the model passes the training preflight's checks in evaluation mode too, and runs one
    record at a time unless they show that records stay apart. Random draws are turned off, since
    they would follow a row's position. A record on which the model raises gets NaN, since the
    error would tell of that record.
    """

    def __init__(self, model: nn.Module, loss: Loss, example: Batch, task: Task) -> None:
        self._objective = objective = Objective(model.eval(), loss)
        self._example, self._task = example, task
        self._device = next(model.parameters()).device
        with seeded_torch(0, self._device):
            self._trial_weights = preflight.shaken(model)
            # A small record has few values, which may round alike by luck, so there are more.
            count = max(MADE_UP_ROWS, chunk_rows(example.inputs) // 2)
            made_up = preflight.make_probe(example.to(self._device), count)
        probe = made_up.rows(slice(preflight.PROBE_ROWS))
        try:
            with preflight.trying(model, self._trial_weights, self._device), torch.no_grad():
                with preflight.WithoutChance():
                    preflight.check_model(objective, probe)
                    alone = preflight.depends_on_company(objective, probe)
                    alone = alone or self._draws(probe, training=False)
                self._has_chance = self._draws(probe, training=False)
                self.draws = self._has_chance or self._draws(probe, training=True)
                model.eval()
                alone = alone or self._checksums(Chunk(probe, len(probe), None), True) is None
                objective.forgets |= alone
                rows, multiple = 1 if alone else chunk_rows(example.inputs), LEAST_ROWS
                if not alone:
                    computed = trace(model, self._run, probe).values_per_row
                    if (fewer := light_rows(computed)) < rows:
                        rows, multiple = fewer, FEWEST_ROWS
                        made_up = made_up.rows(slice(max(MADE_UP_ROWS, rows // 2)))
                self.sizes = ChunkSizes(self._checksums, made_up, rows, rows, multiple)
                # What fails for every record would otherwise pass for a fault of each.
                usual = Chunk(made_up, len(made_up), None).part(0, 1, self.sizes.usual())
                if not np.isfinite(self._run(usual.records).numpy(force=True)).all():
                    raise ValueError("its outputs or its loss are not finite")
        except DpError:
            raise
        except Exception as error:
            raise VeilfedError(
                f"The model fails on made-up records in evaluation mode: {describe_failure(error)}."
            ) from error

    def outputs(self, inputs: Inputs, targets: np.ndarray | None = None) -> np.ndarray:
        """The task's summaries. Those of a dense task need the targets."""
        return self._apply(inputs, targets if self._task.plan.is_dense else None)[:, :-1]

    def losses(self, inputs: Inputs, targets: np.ndarray) -> np.ndarray:
        return self._apply(inputs, targets)[:, -1]

    def measuring(self, metric: Loss, name: str) -> "Evaluator":
        """One whose loss is the user's metric, which so passes the same checks."""

        def bounded(outputs: Any, targets: Tensor) -> Tensor:
            values = metric(outputs, targets)
            if not isinstance(values, Tensor) or values.numel() != len(targets):
                raise ValueError("it must give a tensor with one number for each record")
            return values.float().nan_to_num(0).clamp(0, 1).reshape(len(targets))

        try:
            twin = Evaluator(self._objective.model, bounded, self._example, self._task)
        except VeilfedError as error:
            cause = describe_failure(error.__cause__ or error)
            raise VeilfedError(
                f"model.metric: {name} fails on made-up records: {cause}."
            ) from error
        twin.sizes.usual_only = self.sizes.usual_only
        return twin

    def _run(self, batch: Batch, linear: AlignedLinear | None = None) -> Tensor:
        """Each row's outputs, then its loss. Neither rounding nor chance follows its position."""
        objective, rows = self._objective, len(batch)
        if rows < objective.least_rows:
            return self._run(batch.rows([0] * objective.least_rows), linear)[:rows]
        with ExitStack() as stack:
            stack.enter_context(linear or AlignedLinear())
            if self._has_chance:
                # Draws that cannot be turned off are the same for every record, as each runs alone.
                stack.enter_context(seeded_torch(0, self._device))
                stack.enter_context(preflight.WithoutChance())
            outputs = objective.outputs(batch)
            found = summary(self._task, outputs, batch.targets).float().clone()
            return torch.cat([found, objective.loss(outputs, batch.targets).float().view(-1, 1)], 1)

    def _checksums(self, chunk: Chunk, traced: bool) -> Tensor | None:
        model = self._objective.model
        with preflight.trying(model, self._trial_weights, self._device), torch.no_grad():
            # A last bit that rounds away under our weights need not do so under crafted ones.
            found = trace(model, self._run, chunk.records, checksums=True)
            outputs = checksums(self._run(chunk.records))
        return None if found.objection else torch.stack([found.checksums, outputs], 1)

    def _draws(self, probe: Batch, training: bool) -> bool:
        """Whether the model uses torch's generator."""
        before = preflight.torch_states(self._device)
        self._objective.model.train(training)
        self._objective.outputs(probe)
        return before != preflight.torch_states(self._device)

    def _apply(self, inputs: Inputs, targets: np.ndarray | None) -> np.ndarray:
        self._check_shape(inputs)
        count, like = row_count(inputs), self._example.targets
        if targets is None:
            targets = np.broadcast_to(like[0].numpy(force=True), (count, *like.shape[1:]))
        result = np.full((count, self._task.width + 1), np.nan, np.float32)
        linear = AlignedLinear()

        def fill(start: int, stop: int, size: int) -> None:
            batch = Batch(
                as_tensors(rows_of(inputs, slice(start, stop)), self._example.inputs),
                as_tensor(targets[start:stop], like.dtype),
            )
            chunk = Chunk(batch.to(self._device), len(batch), None).part(0, len(batch), size)
            try:
                result[start:stop] = self._run(chunk.records, linear)[: len(batch)].numpy(
                    force=True
                )
            except Exception as error:
                stop_if_out_of_memory(error)
                if stop - start > 1:
                    fill(start, (start + stop) // 2, size)
                    fill((start + stop) // 2, stop, size)

        self._objective.model.eval()
        with torch.no_grad():
            for chunk in self.sizes.split(count):
                fill(*chunk)
        return result

    def _check_shape(self, inputs: Inputs) -> None:
        """The checks hold for one shape, and another would fail record by record, unseen."""
        expected = shape_of(cast(Inputs, self._example.inputs))
        if shape_of(inputs) != expected:
            raise VeilfedError(
                f"The records have shape {shape_of(inputs)}, but the model takes {expected}."
            )
