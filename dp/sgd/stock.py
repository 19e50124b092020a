"""Opacus's per-sample gradients: for one layer inside the tuned path, or for a whole model."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from opacus.grad_sample.functorch import ft_compute_per_sample_gradient
from torch import Tensor, nn

from dp.sgd.attention import AttentionOfLayers
from dp.sgd.batch import Chunk
from dp.sgd.calls import Call, Found, Unsupported
from dp.sgd.gradients import Dense, add_clipped
from dp.sgd.kernels import AlignedLinear
from dp.sgd.objective import FlatGradient, Objective, trainable

# Opacus writes out every row's whole gradient.
CHUNK_VALUES = 16_000_000
MOST_CHUNK_ROWS = 64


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

    name = "Opacus's per-sample gradients"

    def __init__(self, objective: Objective) -> None:
        # Opacus's hook on the first layer always causes this warning, and is right.
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        if objective.held_buffers:
            raise Unsupported("the model changes its own buffers")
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
        weights = sum(parameter.numel() for parameter in self.parameters)
        self.most_rows = min(max(CHUNK_VALUES // weights, 2), MOST_CHUNK_ROWS)

    def add(self, chunk: Chunk, clip: float, total: FlatGradient) -> int:
        for own, parameter in zip(self._own, self.parameters, strict=True):
            own.data = parameter.data
        try:
            losses = replace(self.objective, model=self._twin).losses(chunk.records, _OutOfPlace())
            (losses.sum() / chunk.rows_per_unit).backward()
            rows = max(len(chunk.records), self.objective.least_rows)
            parts = [
                (_by_unit(own.grad_sample, rows, chunk.units), view)
                for own, view in zip(self._own, total.views, strict=True)
                if own.grad_sample is not None
            ]
            with torch.no_grad():
                return add_clipped(parts, clip, chunk.weights)
        finally:
            self._forget()

    def _forget(self) -> None:
        """Drop all that Opacus keeps of a pass, which a failed pass would leave half done."""
        for own in self._own:
            own.grad = own.grad_sample = None
            own._forward_counter = 0
            vars(own).pop("_current_grad_sample", None)
        for layer in self._twin.modules():
            for name in ("activations", "max_batch_len"):
                vars(layer).pop(name, None)


def _by_unit(samples: Tensor, rows: int, units: int) -> Dense:
    if len(samples) != rows:
        raise Unsupported("a layer's first axis is not the batch")
    values = samples.reshape(units, rows // units, -1)
    return Dense(values[:, 0] if rows == units else values.sum(1))
