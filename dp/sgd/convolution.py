"""The rule for convolutions over one, two or three axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dp.sgd.batch import even_slices
from dp.sgd.calls import Call, Found, by_position, summed
from dp.sgd.gradients import Dense, Outer, UnitGradients, ghost_is_cheaper
from dp.sgd.kernels import ALIGNED_VALUES, aligned

# A grouped convolution beats products with copied patches only where there are many positions,
# and few outputs share the copying of a wide patch.
FEW_POSITIONS, MANY_OUTPUTS, WIDTH_AN_OUTPUT = 64, 64, 5
# Patches are copied in blocks that stay in the cache, and not at all if one unit's are huge.
BLOCK_VALUES, GPU_BLOCK_VALUES, MOST_UNIT_VALUES = 150_000, 32_000_000, 1_000_000
SHORT_RUN = 16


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


def _copied(patches: Tensor) -> Tensor:
    """Torch copies short runs value by value. Numpy can take each run as one item."""
    *outer, size, channels = patches.shape
    run = size * channels
    if run > SHORT_RUN or not patches.is_cpu or not patches[(0,) * len(outer)].is_contiguous():
        return patches
    runs, item = patches.detach().flatten(-2), f"V{run * patches.itemsize}"
    # In torch's memory, which is always aligned alike: products may round by an address.
    copy = runs.new_empty(runs.shape)
    np.copyto(copy.numpy().view(item), runs.numpy().view(item))
    return copy


def _products(flat: Tensor, patches: Tensor, width: int) -> Dense:
    """Each unit's gradient, from its own outputs' gradients and patches."""
    (units, positions, outputs), patches = flat.shape, patches.unflatten(0, (len(flat), -1))
    values = flat.new_empty(units, outputs, width + -width % ALIGNED_VALUES)
    budget = BLOCK_VALUES if flat.is_cpu else GPU_BLOCK_VALUES
    for block in even_slices(units, max(budget // (positions * width), 1)):
        inputs = _copied(patches[block]).reshape(-1, positions, width).contiguous()
        torch.bmm(flat[block].mT, aligned(inputs), out=values[block])
    return Dense(values[..., :width].flatten(1), channels_last=True)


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
    as_image = call.rearranges and len(kernel) == 1
    if as_image:  # torch has no channels-last form for one axis, and would transpose at each call
        function, input, kernel = F.conv2d, input.unsqueeze(2), [1, *kernel]
        stride, dilation, margins = (1, *stride), (1, *dilation), [*margins, 0, 0]
        padding = padding if isinstance(padding, str) else (0, margins[0])
    if call.rearranges and len(kernel) == 2:
        # `contiguous` leaves a single channel as it is, and the output would be channels-first.
        input = input.to(memory_format=torch.channels_last)

    def weight_gradients(gradient: Tensor, flat: Tensor) -> UnitGradients:
        units, positions, width = call.units, flat.shape[1], channels * math.prod(kernel)
        is_ghost = ghost_is_cheaper(positions, outputs, width)
        copies = positions <= FEW_POSITIONS or (
            positions * width <= MOST_UNIT_VALUES
            and (outputs >= MANY_OUTPUTS or width <= WIDTH_AN_OUTPUT * outputs)
        )
        if groups == 1 and (is_ghost or copies):
            padded = F.pad(input, margins) if any(margins) else input
            patches = _patches(padded, kernel, stride, dilation)
            if is_ghost:
                return Outer(flat, by_position(call, patches, width), channels_last=True)
            return _products(flat, patches, width)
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
        flat = by_position(call, gradient.movedim(1, -1), outputs)
        if call.trains(weight):
            yield weight, weight_gradients(gradient, flat)
        if bias is not None and call.trains(bias):
            yield bias, summed(flat)

    filters = weight.unsqueeze(2) if as_image else weight
    output = call.watch(function(input, filters, bias, stride, padding, dilation, groups), found)
    return output.squeeze(2) if as_image else output
