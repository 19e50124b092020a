"""Large matrix products through oneDNN, and tanh through numpy.

Torch hands both to MKL, which on AMD's AVX-512 processors runs at less than half the speed.

For the model's own layers the choice follows from the size of one record, and never from how many
were drawn: kernels round differently, and weights can be crafted to magnify that.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp.errors import Unsupported
from dp.sgd.attention import multi_head_attention

# Below these, preparing the kernel costs more than it saves.
LEAST_MULTIPLICATIONS = 4_000_000
LEAST_RECORD_MULTIPLICATIONS = 60_000
LEAST_RECORD_TANH_VALUES = 768
ALIGNED_VALUES = 4
# A product that is to be added is made in parts that stay in the cache.
PRODUCT_VALUES = 1 << 20

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
# OpenBLAS rounds a row by its place in nearly every size of batch, and oneDNN does not.
_ALWAYS = not torch.backends.mkl.is_available()
_AVAILABLE = (
    torch.backends.mkldnn.is_available()
    and (_CAPABILITY == "AVX512" or (_ALWAYS and _CAPABILITY == "AVX2"))
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def _fits(*tensors: Tensor) -> bool:
    return _AVAILABLE and all(part.is_cpu and part.dtype == torch.float32 for part in tensors)


def _onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With any other strides oneDNN falls back to a loop that is hundreds of times slower.
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    if bias is not None and bias.shape != weight.shape[:1]:  # oneDNN does not broadcast
        return _onednn_linear(rows, weight, None) + bias
    # It also ignores a bias's strides.
    bias = bias if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, outside autograd."""
    if left.numel() * right.shape[1] >= LEAST_MULTIPLICATIONS and _fits(left, right):
        # oneDNN copies the left factor, which should be the smaller where both are long.
        if left.shape[1] > len(left) > right.shape[1]:
            total, left, right = total.T, right.T, left.T
        rows = max(PRODUCT_VALUES // right.shape[1], 1)
        for part, factor in zip(total.split(rows), left.split(rows), strict=True):
            part.add_(_onednn_linear(factor, right.T, None))
    else:
        total.addmm_(left, right)


def aligned(values: Tensor) -> Tensor:
    """With zeros at the end of each row, so that all rows have the same alignment.

    MKL adds up in an order that follows from a row's address, and one more record moves all the
    rows after it.
    """
    extra = -values.shape[-1] % ALIGNED_VALUES
    return F.pad(values, (0, extra)) if extra else values


def aligned_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, rounding each row alike wherever it lies. The weights may get no gradient."""
    if _ALWAYS and weight.dim() == 2 and _fits(input, weight):
        return _Linear.apply(input, weight, bias)
    if input.shape[-1:] == weight.shape[-1:]:  # padding must not hide a misfit
        input, weight = aligned(input), aligned(weight)
    return F.linear(input, weight, bias)


class AlignedLinear(TorchFunctionMode):
    """Runs a model's linear layers through `aligned_linear`.

    It pads each parameter once, so one instance serves only while the weights stay as they are.
    """

    def __init__(self) -> None:
        super().__init__()
        self._padded: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            with suppress(Unsupported):
                return multi_head_attention(self._call, *args, **(kwargs or {}))
        return self._call(func, *args, **(kwargs or {}))

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (self._linear if function is F.linear else function)(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_fixed = isinstance(weight, nn.Parameter) and not torch.is_grad_enabled()
        is_large = weight.dim() == 2 and weight.numel() >= LEAST_RECORD_MULTIPLICATIONS
        if is_fixed and is_large and _fits(input, weight):
            return _onednn_linear(input, weight, bias)
        if is_fixed and not _ALWAYS and input.shape[-1:] == weight.shape[-1:]:
            if weight not in self._padded:
                self._padded[weight] = aligned(weight)
            input, weight = aligned(input), self._padded[weight]
        return aligned_linear(input, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        (weight,) = ctx.saved_tensors
        wanted = ctx.needs_input_grad[0]
        return _onednn_linear(gradient, weight.T, None) if wanted else None, None, None


def linear_without_weight_gradient(
    records: int, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`F.linear` for a caller that wants no gradient of the weight or the bias from autograd."""
    large = input.numel() * len(weight) >= LEAST_RECORD_MULTIPLICATIONS * records
    if large and weight.dim() == 2 and _fits(input, weight):
        return _Linear.apply(input, weight, bias)
    return aligned_linear(input, weight, bias)


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        output = torch.empty_like(values)
        with np.errstate(all="ignore"):
            np.tanh(values.detach().numpy(), out=output.numpy())
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


def tanh(records: int, input: Tensor) -> Tensor:
    large = input.numel() >= LEAST_RECORD_TANH_VALUES * records
    return _Tanh.apply(input) if large and _fits(input) else torch.tanh(input)
