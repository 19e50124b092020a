"""Opacus's per-sample gradients: for one layer inside the tuned path, or for a whole model."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from opacus.grad_sample.functorch import ft_compute_per_sample_gradient
from opacus.layers import DPMultiheadAttention
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp.sgd.batch import Chunk
from dp.sgd.gradients import Dense, add_clipped
from dp.sgd.objective import FlatGradient, Objective, trainable
from dp.sgd.rules import Call, Found, Unsupported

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


class _OutOfPlace(TorchFunctionMode):
    """Opacus's backward hooks forbid `+=` and in-place activations on a layer's output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("inplace"):
            kwargs = {**kwargs, "inplace": False}
        if func is Tensor.add_ and args[0].requires_grad:
            func = Tensor.add
        return func(*args, **kwargs)


class _Attention(nn.Module):
    """Opacus's attention layer in the place of torch's, on views of the same weights."""

    # Torch's transformer layers read these to choose their inference shortcut.
    in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, plain: nn.MultiheadAttention) -> None:
        super().__init__()
        self.batch_first = plain.batch_first
        self.inner = DPMultiheadAttention(
            plain.embed_dim,
            plain.num_heads,
            plain.dropout,
            bias=plain.in_proj_bias is not None,
            batch_first=plain.batch_first,
        )
        self.inner.out_proj.weight = plain.out_proj.weight
        self.inner.out_proj.bias = plain.out_proj.bias
        # (the third, the parameter that it is a third of, which third)
        self.thirds: list[tuple[nn.Parameter, nn.Parameter, int]] = []
        for part, layer in enumerate((self.inner.qlinear, self.inner.klinear, self.inner.vlinear)):
            for name, packed in (("weight", plain.in_proj_weight), ("bias", plain.in_proj_bias)):
                if packed is not None:
                    third = nn.Parameter(packed.data.chunk(3)[part], packed.requires_grad)
                    setattr(layer, name, third)
                    self.thirds.append((third, packed, part))

    def forward(self, *args: Any, is_causal: bool = False, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


class OpacusPath:
    """Opacus's hooks sit on a twin that shares the model's storage, never on the model."""

    name = "Opacus's per-sample gradients"

    def __init__(self, objective: Objective) -> None:
        model = objective.model
        self.parameters = trainable(model)
        shared: dict[int, Any] = {id(value): value for value in model.buffers()}
        shared |= {id(value): value for value in model.parameters()}
        shared |= {id(value): nn.Parameter(value.data) for value in self.parameters}
        places = {id(shared[id(value)]): index for index, value in enumerate(self.parameters)}
        twin = copy.deepcopy(model, shared)
        # (the twin's parameter, the index of the model's, which third of it or None)
        self._links: list[tuple[Any, int, int | None]] = []
        for name, layer in list(twin.named_modules()):
            if type(layer) is nn.MultiheadAttention:
                attention = _Attention(layer)
                twin.set_submodule(name, attention)
                self._links += [
                    (third, places[id(packed)], part)
                    for third, packed, part in attention.thirds
                    if third.requires_grad
                ]
        self._links += [
            (own, places[id(own)], None) for own in trainable(twin) if id(own) in places
        ]
        self._hooked = GradSampleModule(twin, loss_reduction="sum", strict=False)
        self.objective = objective
        self._twin = twin
        weights = sum(parameter.numel() for parameter in self.parameters)
        self.most_rows = min(max(CHUNK_VALUES // weights, 2), MOST_CHUNK_ROWS)

    def add(self, chunk: Chunk, clip: float, total: FlatGradient) -> None:
        totals = []
        for own, index, third in self._links:
            source, view = self.parameters[index].data, total.views[index]
            own.data = source if third is None else source.chunk(3)[third]
            totals.append(view if third is None else view.chunk(3)[third])
        try:
            with _OutOfPlace():
                losses = replace(self.objective, model=self._twin).losses(chunk.records)
            (losses.sum() / chunk.rows_per_unit).backward()
            rows = max(len(chunk.records), self.objective.least_rows)
            parts = [
                (_by_unit(own.grad_sample, rows, chunk.units), view)
                for (own, _, _), view in zip(self._links, totals, strict=True)
                if own.grad_sample is not None
            ]
            with torch.no_grad():
                add_clipped(parts, clip, chunk.weights)
        finally:
            self._forget()

    def _forget(self) -> None:
        """Drop all that Opacus keeps of a pass, which a failed pass would leave half done."""
        for own, _, _ in self._links:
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
