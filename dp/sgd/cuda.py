"""What a CUDA device needs so that results repeat, and so that no record can end the process."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ASSERTING = {F.binary_cross_entropy}


def make_exact(device: torch.device) -> None:
    """TF32's short mantissa would look like records mixing. The settings are the process's, and
    stay, since threads could not take turns to put them back."""
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False


def add_at(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """On CUDA, `index_add_` adds in whatever order its threads arrive. `index_put_` sorts first."""
    if total.is_cpu:
        return total.index_add_(0, rows, values)
    return total.index_put_((rows,), values, accumulate=True)


def without_assertions(loss: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """On CUDA, `binary_cross_entropy` meets a value outside [0, 1] with an assertion, after which
    the device is lost. Here such a value gives NaN, and its unit is left out."""

    def guarded(outputs: Any, targets: Tensor) -> Tensor:
        with _ChancesOnly():
            return loss(outputs, targets)

    return guarded


class _ChancesOnly(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _ASSERTING:
            return func(*args, **kwargs)
        chances, targets, *rest = args
        valid = (chances >= 0) & (chances <= 1) & (targets >= 0) & (targets <= 1)
        reduction = kwargs.get("reduction", "mean")
        safe = [*(torch.where(valid, each, 0.5) for each in (chances, targets)), *rest]
        losses = func(*safe, **kwargs | {"reduction": "none"})
        losses = losses + chances * torch.where(valid, 0.0, torch.nan)
        return losses if reduction == "none" else getattr(losses, reduction)()
