"""Opacus's per-sample gradients and clipping, and its rule for one layer in the tuned path."""

import copy
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from dp.errors import Unsupported
from dp.sgd.attention import AttentionOfLayers
from dp.sgd.batch import Batch, Chunk, even_slices
from dp.sgd.calls import Call, Found
from dp.sgd.gradients import LONGEST_SUM, Dense, checksums
from dp.sgd.kernels import AlignedLinear
from dp.sgd.objective import FlatGradient, Objective, forgetting, root_logger_kept, trainable

with root_logger_kept():
    from opacus.grad_sample import GradSampleModule
    from opacus.grad_sample.functorch import ft_compute_per_sample_gradient
    from opacus.optimizers import DPOptimizer

# A chunk holds every row's whole gradient, beside all that the forward pass computes.
CHUNK_VALUES = 16_000_000
MOST_CHUNK_ROWS = 512


def layer_rule(
    model: nn.Module, parameter: nn.Parameter, function: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """A rule for a layer that is one call of `function`, such as PReLU or ConvTranspose2d."""
    name, layer = next(
        (name, layer)
        for name, layer in model.named_modules()
        if any(own is parameter for own in layer.parameters(recurse=False))
    )
    if not type(layer).__module__.startswith("torch.nn") or any(True for _ in layer.children()):
        raise Unsupported(f"{name or 'the model'} passes a parameter to {function.__name__}")
    sampler = GradSampleModule.GRAD_SAMPLERS.get(type(layer), ft_compute_per_sample_gradient)
    # Opacus hangs state on the layer that it is given; this copy shares the parameters.
    layer = copy.copy(layer)

    def rule(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def found(gradient: Tensor) -> Found:
            inputs, gradient = call.by_unit(input).contiguous(), call.by_unit(gradient).contiguous()
            for own, samples in sampler(layer, [inputs], gradient).items():
                if call.trains(own):
                    yield own, Dense(samples.reshape(call.units, -1, own.numel()).sum(1))

        return call.watch(function(input, *args, **kwargs).clone(), found)

    return rule


class _OutOfPlace(AlignedLinear):
    """Opacus's backward hooks forbid `+=` and in-place activations on a layer's output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("inplace"):
            kwargs = {**kwargs, "inplace": False}
        if func is Tensor.add_ and args[0].requires_grad:
            func = Tensor.add
        return super().__torch_function__(func, types, args, kwargs)


class OpacusPath:
    """Opacus's hooks sit on a twin that shares the model's storage, never on the model."""

    kind, name = "opacus", "Opacus's per-sample gradients"

    def __init__(self, objective: Objective, size_of_row: int) -> None:
        # Opacus's hook on the first layer always causes this warning, and is right.
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        warnings.filterwarnings("ignore", "There is a performance drop")
        model = objective.model
        self.objective, self.parameters = objective, trainable(model)
        self._own: list[Any] = [nn.Parameter(value.data) for value in self.parameters]
        shared: dict[int, Any] = {
            id(value): value for value in (*model.buffers(), *model.parameters())
        }
        shared |= {id(value): own for value, own in zip(self.parameters, self._own, strict=True)}
        self._twin = copy.deepcopy(model, shared)
        for name, layer in list(self._twin.named_modules()):
            if AttentionOfLayers.fits(layer):
                self._twin.set_submodule(name, AttentionOfLayers(layer))
        self._hooks = GradSampleModule(self._twin, loss_reduction="sum", strict=False)
        self.most_rows = min(max(CHUNK_VALUES // size_of_row, 2), MOST_CHUNK_ROWS)
        self._optimizer = DPOptimizer(
            # It only clips, and a real optimizer would import torch's compiler.
            SimpleNamespace(param_groups=[]),
            noise_multiplier=0,
            max_grad_norm=1,
            expected_batch_size=None,
            loss_reduction="sum",
        )

    def add(self, chunk: Chunk, clip: float, total: FlatGradient) -> int:
        """Opacus has no weights, so the units of each weight are clipped and summed apart."""
        found = self._gradients(chunk)
        # Its norms lose precision over a longer stretch, and would then clip too little.
        samples = [piece for part in found.values() for piece in part.split(LONGEST_SUM, 1)]
        totals = [piece for at in found for piece in total.views[at].view(-1).split(LONGEST_SUM)]
        weights = total.vector.new_ones(chunk.units) if chunk.weights is None else chunk.weights
        # One NaN would make its whole sum NaN.
        finite = torch.stack([part.sum(1) for part in found.values()]).isfinite().all(0)
        counted = finite & (weights > 0)
        for weight in weights[counted].unique().tolist():
            units = (counted & (weights == weight)).nonzero().view(-1)
            which = slice(len(units)) if units[-1] == len(units) - 1 else units
            sums = self._clipped_sums([piece[which] for piece in samples], clip)
            for piece, clipped in zip(totals, sums, strict=True):
                piece.add_(clipped, alpha=weight)
        return int((~finite & (weights > 0)).sum())

    def checksums(self, chunk: Chunk) -> Tensor:
        return torch.stack([checksums(part) for part in self._gradients(chunk).values()], 1)

    def _clipped_sums(self, samples: list[Tensor], clip: float) -> list[Tensor]:
        holders: list[Any] = [part.new_empty(0).requires_grad_() for part in samples]
        for holder, part in zip(holders, samples, strict=True):
            holder.grad_sample, holder.summed_grad = part, None
        self._optimizer.param_groups, self._optimizer.max_grad_norm = [{"params": holders}], clip
        try:
            self._optimizer.clip_and_accumulate()
        finally:
            self._optimizer.param_groups = []
        return [holder.summed_grad for holder in holders]

    def _gradients(self, chunk: Chunk) -> dict[int, Tensor]:
        """By parameter, as (units, size). A person too large for one pass takes several."""
        found: dict[int, Tensor] = {}
        most = self.most_rows if chunk.units == 1 else len(chunk.records)
        for rows in even_slices(len(chunk.records), most):
            for at, part in self._one_pass(chunk.records.rows(rows), chunk).items():
                found[at] = found[at] + part if at in found else part
        return found

    def _one_pass(self, records: Batch, chunk: Chunk) -> dict[int, Tensor]:
        for own, parameter in zip(self._own, self.parameters, strict=True):
            own.data = parameter.data
        objective = replace(self.objective, model=self._twin, forgets=False)
        rows = max(len(records), objective.least_rows)
        try:
            # Around both passes, as Opacus keeps a layer's inputs on the layer.
            with forgetting(self._twin) if self.objective.forgets else nullcontext():
                losses = objective.losses(records, _OutOfPlace())
                self._check_calls(rows)
                (losses.sum() / chunk.rows_per_unit).backward()
            return {
                at: _by_unit(own.grad_sample, rows, chunk.units)
                for at, own in enumerate(self._own)
                if own.grad_sample is not None
            }
        finally:
            self._forget()

    def _check_calls(self, rows: int) -> None:
        """Opacus would give the first rows the gradient of a call that all rows share."""
        for layer in self._twin.modules():
            for inputs in getattr(layer, "activations", ()):
                if inputs and isinstance(inputs[0], Tensor) and inputs[0].shape[:1] != (rows,):
                    raise Unsupported("a layer's first axis is not the batch")

    def _forget(self) -> None:
        """Drop all that Opacus keeps of a pass, which a failed pass would leave half done."""
        for own in self._own:
            own.grad = own.grad_sample = None
            own._forward_counter = 0
            vars(own).pop("_current_grad_sample", None)
        for layer in self._twin.modules():
            for name in ("activations", "max_batch_len"):
                vars(layer).pop(name, None)


def _by_unit(samples: Tensor, rows: int, units: int) -> Tensor:
    if len(samples) != rows:
        raise Unsupported("a layer's first axis is not the batch")
    values = samples.detach().reshape(units, rows // units, -1)
    return values[:, 0] if rows == units else values.sum(1)
