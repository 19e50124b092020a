"""How many rows make a whole number of vector registers, in the calls where that matters.

Some of torch's kernels finish a tensor's last few values with other code, which rounds differently.
One more record moves other records into or out of that tail, and weights can be crafted to magnify
the difference. A chunk that is padded to a multiple of these rows has no record there.
"""

import math
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from dp.sgd.batch import Batch
from dp.sgd.objective import Objective

# Two registers of AVX-512, which is one pass of torch's elementwise loop.
LOOP_VALUES = 32
# A product with one column takes this many rows at once.
PRODUCT_ROWS = 8
# Convolutions and attention share their work out in blocks of this many rows.
BLOCK_ROWS = 4

_PRODUCTS = {"linear", "matmul", "mm", "addmm"}
_BLOCKED = {
    "conv1d", "conv2d", "conv3d", "multi_head_attention_forward", "scaled_dot_product_attention",
}  # fmt: skip
_ELEMENTWISE = {
    "binary_cross_entropy_with_logits", "celu", "cosh", "elu", "exp2", "expit", "gelu",
    "logaddexp", "mish", "pow", "rpow", "selu", "sigmoid", "silu", "sinh", "softplus",
}  # fmt: skip


class _Tails(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self.multiple = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_").removeprefix("special_")
        if name in _BLOCKED:
            self._need(BLOCK_ROWS, 1)
        if not isinstance(result, Tensor) or (name == "pow" and _is_small_power(args)):
            return result
        width = max(result.numel() // self._rows, 1)
        if name in _ELEMENTWISE:
            self._need(LOOP_VALUES, width)
        elif name in _PRODUCTS and (result.dim() == 1 or result.shape[-1:] == (1,)):
            self._need(PRODUCT_ROWS, width)
        return result

    def _need(self, values: int, width: int) -> None:
        self.multiple = max(self.multiple, values // math.gcd(values, width))


def _is_small_power(args: tuple[Any, ...]) -> bool:
    """Squares and cubes are plain products."""
    return len(args) == 2 and not isinstance(args[1], Tensor) and args[1] in (2, 3)


def row_multiple(objective: Objective, probe: Batch) -> int:
    """A power of two, which is 1 for most models."""
    tails = _Tails(len(probe))
    objective.losses(probe, tails)
    return tails.multiple
