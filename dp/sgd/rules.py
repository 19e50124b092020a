"""For each torch function that takes a weight: how to run it, and its gradient for each unit.

A rule takes the function's own arguments after a `Call`. It computes the output and tells the
call what to do with the output's gradient once the backward pass has found it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dp.errors import Unsupported
from dp.sgd.calls import Call, Found, by_position, summed
from dp.sgd.convolution import convolution
from dp.sgd.embeddings import embedding, embedding_bag
from dp.sgd.gradients import Dense, Outer
from dp.sgd.kernels import linear_without_weight_gradient


def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    shape = (*input.shape[:-1], outputs)

    def found(gradient: Tensor) -> Found:
        gradient = by_position(call, gradient.view(shape), outputs)
        if call.trains(weight):
            yield weight, Outer(gradient, by_position(call, input, inputs))
        if bias is not None and call.trains(bias):
            yield bias, summed(gradient)

    if input.dim() == 2:
        return call.watch(linear_without_weight_gradient(call.rows, input, weight, bias), found)
    # On more axes torch returns a view, and changing that in place would bypass the watch.
    output = linear_without_weight_gradient(call.rows, input.reshape(-1, inputs), weight, bias)
    return call.watch(output, found).view(shape)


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
            yield weight, summed(by_position(call, products, weight.numel()))
        if bias is not None and call.trains(bias):
            yield bias, summed(by_position(call, gradient.movedim(channel_axis, -1), bias.numel()))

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
    """Keeps the statistics, since normalising again would take two more passes over the input."""
    rows, channels = input.shape[:2]
    if not (input.is_cpu and input.is_contiguous(memory_format=torch.channels_last)):
        input = input.contiguous()
    factor, shift = (each if each is None else each.contiguous() for each in (weight, bias))
    output, means, scales = torch.native_group_norm(
        input, factor, shift, rows, channels, input[0, 0].numel(), num_groups, eps
    )

    def by_row(values: Tensor) -> Tensor:
        return values.movedim(1, -1).reshape(rows, -1, channels).sum(1)

    def found(gradient: Tensor) -> Found:
        sums, grouped = by_row(gradient), (rows, num_groups, -1)
        if weight is not None and call.trains(weight):
            centred = by_row(gradient * input).view(grouped) - sums.view(grouped) * means[..., None]
            yield weight, summed(by_position(call, centred * scales[..., None], channels))
        if bias is not None and call.trains(bias):
            yield bias, summed(by_position(call, sums, channels))

    return call.watch(output, found)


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
        gradient = by_position(call, gradient.view(shape), outputs)
        yield right, Outer(by_position(call, left, inputs), gradient)

    rows, weight = left.reshape(-1, inputs), right.T.contiguous()
    return call.watch(linear_without_weight_gradient(call.rows, rows, weight), found).view(shape)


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
    Tensor.expand_as: partial(spread, Tensor.expand_as),
    Tensor.repeat: partial(spread, Tensor.repeat),
    torch.matmul: matmul,
    Tensor.matmul: matmul,
}
