"""For each torch function that takes a weight: how to run it, and its gradient for each unit.

A rule takes the function's own arguments after a `Call`. It computes the output and tells the
call what to do with the output's gradient once the backward pass has found it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dp.sgd.gradients import Dense, Lookups, Outer, UnitGradients, ghost_is_cheaper
from dp.sgd.products import linear_without_weight_gradient

Found = Iterator[tuple[Tensor, UnitGradients]]

# With fewer output positions, copying patches beats a grouped convolution.
FEW_POSITIONS = 36


class Unsupported(Exception):
    """This path cannot give exact gradients for this model. The text says why."""


class Call(Protocol):
    """One call of a function during the forward pass over a chunk."""

    units: int
    channels_last: bool

    def trains(self, value: Any) -> bool:
        """Whether a value is a trainable parameter, or made from parameters alone."""

    def by_unit(self, values: Tensor) -> Tensor:
        """A tensor laid out like the call's output, with its batch axis moved to the front."""

    def watch(self, output: Tensor, then: Callable[[Tensor], Found]) -> Tensor:
        """Have `then` called with the gradient of `output`, which is returned."""


def _positions(call: Call, values: Tensor, width: int) -> Tensor:
    return call.by_unit(values).reshape(call.units, -1, width)


def _summed(values: Tensor) -> Dense:
    return Dense(values.sum(1) if values.shape[1] > 1 else values[:, 0])


def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    shape = (*input.shape[:-1], outputs)

    def found(gradient: Tensor) -> Found:
        gradient = _positions(call, gradient.view(shape), outputs)
        if call.trains(weight):
            yield weight, Outer(gradient, _positions(call, input, inputs))
        if bias is not None and call.trains(bias):
            yield bias, _summed(gradient)

    if input.dim() == 2:
        return call.watch(linear_without_weight_gradient(input, weight, bias), found)
    # On more axes torch returns a view, and changing that in place would bypass the watch.
    output = linear_without_weight_gradient(input.reshape(-1, inputs), weight, bias)
    return call.watch(output, found).view(shape)


def _per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


def _patches(
    images: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """A view of (rows, channels, *space) as (rows, *places, *kernel, channels)."""
    windows = images.movedim(1, -1)
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True)):
        windows = windows.unfold(1 + axis, gap * (size - 1) + 1, step)[..., ::gap]
    return windows.movedim(1 + len(kernel), -1)


def _margins(padding: Any, kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """The zeros before and after each axis, last axis first, as `F.pad` wants them."""
    if padding == "same":
        spans = [gap * (size - 1) for size, gap in zip(kernel, dilation, strict=True)]
    else:
        spans = [2 * side for side in _per_axis(0 if padding == "valid" else padding, len(kernel))]
    return [side for span in reversed(spans) for side in (span // 2, span - span // 2)]


def _units_as_groups(values: Tensor, units: int) -> Tensor:
    """(rows, channels, *space) as (a unit's rows, units * channels, *space), channels last."""
    side_by_side = values.movedim(1, -1).unflatten(0, (units, -1)).movedim(0, -2)
    return side_by_side.flatten(-2).contiguous().movedim(-1, 1)


def convolution(
    function: Callable[..., Tensor],
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    outputs, channels, *kernel = weight.shape
    stride, dilation = _per_axis(stride, len(kernel)), _per_axis(dilation, len(kernel))
    margins = _margins(padding, kernel, dilation)
    if call.channels_last and len(kernel) == 2:
        # `contiguous` leaves a single channel as it is, and the output would be channels-first.
        input = input.to(memory_format=torch.channels_last)

    def weight_gradients(gradient: Tensor, by_position: Tensor) -> UnitGradients:
        units, positions, width = call.units, by_position.shape[1], channels * math.prod(kernel)
        if groups == 1 and (
            positions <= FEW_POSITIONS or ghost_is_cheaper(positions, outputs, width)
        ):
            padded = F.pad(input, margins) if any(margins) else input
            patches = _positions(call, _patches(padded, kernel, stride, dilation), width)
            return Outer(by_position, patches, channels_last=True)
        # With one group for each unit, the ordinary weight gradient keeps the units apart.
        even = margins[::2] == margins[1::2]
        _, values, _ = torch.ops.aten.convolution_backward(
            _units_as_groups(gradient, units),
            _units_as_groups(input if even else F.pad(input, margins), units),
            weight.new_empty(units * outputs, *kernel, channels).movedim(-1, 1),
            None,
            stride,
            margins[::-2] if even else [0] * len(kernel),
            dilation,
            False,
            [0] * len(kernel),
            units * groups,
            (False, True, False),
        )
        return Dense(values.movedim(1, -1).reshape(units, -1), channels_last=True)

    def found(gradient: Tensor) -> Found:
        by_position = _positions(call, gradient.movedim(1, -1), outputs)
        if call.trains(weight):
            yield weight, weight_gradients(gradient, by_position)
        if bias is not None and call.trains(bias):
            yield bias, _summed(by_position)

    return call.watch(function(input, weight, bias, stride, padding, dilation, groups), found)


def _scaled_and_shifted(
    call: Call,
    output: Tensor,
    normalized: Callable[[], Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    channel_axis: int = -1,
) -> Tensor:
    """Watch `output`, which is `normalized() * weight + bias`."""

    def found(gradient: Tensor) -> Found:
        if weight is not None and call.trains(weight):
            products = normalized().mul_(gradient).movedim(channel_axis, -1)
            yield weight, _summed(_positions(call, products, weight.numel()))
        if bias is not None and call.trains(bias):
            yield bias, _summed(_positions(call, gradient.movedim(channel_axis, -1), bias.numel()))

    return call.watch(output, found)


def layer_norm(
    call: Call,
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    normalize = partial(F.layer_norm, input, normalized_shape, eps=eps)
    return _scaled_and_shifted(call, normalize(weight, bias), normalize, weight, bias)


def group_norm(
    call: Call,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    normalize = partial(F.group_norm, input, num_groups, eps=eps)
    return _scaled_and_shifted(call, normalize(weight, bias), normalize, weight, bias, 1)


def batch_norm(
    call: Call,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        raise Unsupported("it normalises over the batch")
    normalize = partial(F.batch_norm, input, running_mean, running_var, eps=eps)
    return _scaled_and_shifted(call, normalize(weight, bias), normalize, weight, bias, 1)


def _without_padding(lookups: Lookups, padding_idx: int | None) -> Lookups:
    if padding_idx is not None:
        kept = (lookups.ids != padding_idx % lookups.table_rows).nonzero().view(-1)
        lookups.ids, lookups.sources, lookups.scales = (
            values.index_select(0, kept)
            for values in (lookups.ids, lookups.sources, lookups.scales)
        )
    return lookups


def embedding(
    call: Call,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq:
        raise Unsupported("it rescales rows by what the whole batch holds")
    table_rows, width = weight.shape

    def found(gradient: Tensor) -> Found:
        gradient = _positions(call, gradient.view(*input.shape, width), width)
        ids = call.by_unit(input).reshape(-1).long()
        sources = torch.arange(len(ids), device=ids.device)
        lookups = Lookups(gradient, ids, sources, gradient.new_ones(len(ids)), table_rows)
        yield weight, _without_padding(lookups, padding_idx)

    output = F.embedding(input.reshape(-1), weight, padding_idx)
    return call.watch(output, found).view(*input.shape, width)


def embedding_bag(
    call: Call,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq:
        raise Unsupported("it rescales rows by what the whole batch holds")
    if mode == "max" or call.trains(per_sample_weights):
        raise Unsupported("only sums and means of rows have a rule")
    output = F.embedding_bag(
        input,
        weight,
        offsets,
        mode=mode,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
    )

    def found(gradient: Tensor) -> Found:
        ids = input.reshape(-1).long()
        places = torch.arange(len(ids), device=ids.device)
        if offsets is None:
            bags = places // input.shape[1]
        else:
            bags = torch.bucketize(places, offsets[1 : len(gradient)].long(), right=True)
        scales = gradient.new_ones(len(ids)) if per_sample_weights is None else per_sample_weights
        by_unit = _positions(call, gradient, weight.shape[1])
        lookups = Lookups(by_unit, ids, bags, scales.reshape(-1), len(weight))
        lookups = _without_padding(lookups, padding_idx)
        if mode == "mean":
            lookups.scales = lookups.scales / lookups.sources.bincount()[lookups.sources]
        yield weight, lookups

    return call.watch(output, found)


def _broadcast_gradient(call: Call, gradient: Tensor, shape: torch.Size) -> Dense:
    """The gradient of a tensor that was broadcast to the output, over the batch axis too."""
    aligned = gradient.new_empty([1] * (gradient.dim() - len(shape)) + list(shape), device="meta")
    gradient, aligned = call.by_unit(gradient), call.by_unit(aligned)
    if len(aligned) != 1:
        raise Unsupported("a parameter lies along the batch axis")
    gradient = gradient.unflatten(0, (call.units, -1)).sum_to_size(call.units, *aligned.shape)
    return Dense(gradient.reshape(call.units, -1))


def add(call: Call, left: Any, right: Any) -> Tensor:
    """Position embeddings and hand-written biases."""
    shared = left if call.trains(left) else right
    return call.watch(
        left + right,
        lambda gradient: iter([(shared, _broadcast_gradient(call, gradient, shared.shape))]),
    )


def multiply(call: Call, left: Any, right: Any) -> Tensor:
    """Layer scales and hand-written norms."""
    shared, other = (left, right) if call.trains(left) else (right, left)
    return call.watch(
        left * right,
        lambda gradient: iter(
            [(shared, _broadcast_gradient(call, gradient * other, shared.shape))]
        ),
    )


def spread(function: Callable[..., Tensor], call: Call, shared: Tensor, *sizes: Any) -> Tensor:
    """A class token or a learned first state, copied for each row."""
    return call.watch(
        function(shared, *sizes).clone(),
        lambda gradient: iter([(shared, _broadcast_gradient(call, gradient, shared.shape))]),
    )


def matmul(call: Call, left: Tensor, right: Tensor) -> Tensor:
    """`inputs @ weight`, as in a hand-written layer or a tied decoder."""
    if call.trains(left) or right.dim() != 2:
        raise Unsupported("only a matrix on the right of a product has a rule")
    inputs, outputs = right.shape
    shape = (*left.shape[:-1], outputs)

    def found(gradient: Tensor) -> Found:
        gradient = _positions(call, gradient.view(shape), outputs)
        yield right, Outer(_positions(call, left, inputs), gradient)

    return call.watch(left.reshape(-1, inputs) @ right, found).view(shape)


RULES: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.linear: linear,
    F.conv1d: partial(convolution, F.conv1d),
    F.conv2d: partial(convolution, F.conv2d),
    F.conv3d: partial(convolution, F.conv3d),
    F.layer_norm: layer_norm,
    F.group_norm: group_norm,
    F.batch_norm: batch_norm,
    F.embedding: embedding,
    F.embedding_bag: embedding_bag,
    torch.add: add,
    Tensor.add: add,
    Tensor.add_: add,
    torch.mul: multiply,
    Tensor.mul: multiply,
    Tensor.expand: partial(spread, Tensor.expand),
    Tensor.repeat: partial(spread, Tensor.repeat),
    torch.matmul: matmul,
    Tensor.matmul: matmul,
}
