"""Dropout with masks from the cipher.

One more record shifts the masks of all that follow it. That is harmless only if nobody can guess
the masks, and torch's generator keeps just 32 bits of its seed.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dp.randomness import Randomness
from dp.sgd.attention import additive, multi_head_attention
from dp.sgd.calls import Unsupported

LEVELS = 2**16


class SecretDropout(TorchFunctionMode):
    """Covers `F.dropout` and attention. Any other draw still comes from torch."""

    def __init__(self, randomness: Randomness) -> None:
        super().__init__()
        self._randomness = randomness

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return self._dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention and (args[4:5] or [kwargs.get("dropout_p")])[0]:
            return self._attention(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            try:
                # A mode is off inside its own handler, and must see the dropout within.
                with self:
                    return multi_head_attention(lambda call, *own: call(*own), *args, **kwargs)
            except Unsupported:
                pass
        return func(*args, **kwargs)

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or not 0 < p < 1:
            return F.dropout(input, p, training, inplace)
        draws = np.frombuffer(self._randomness.bytes(2 * input.numel()), "<u2")
        dropped = min(round(p * LEVELS), LEVELS - 1)
        factors = (draws >= dropped) * np.float32(LEVELS / (LEVELS - dropped))
        mask = torch.from_numpy(factors).view(input.shape).to(input)
        return input.mul_(mask) if inplace else input * mask

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            copies = query.shape[-3] // key.shape[-3]
            key, value = key.repeat_interleave(copies, -3), value.repeat_interleave(copies, -3)
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if is_causal:
            attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is None:
            return self._dropout(scores.softmax(-1), dropout_p) @ value
        mask = additive(~attn_mask if attn_mask.dtype == torch.bool else attn_mask, scores)
        # As in torch, a position that may attend to nothing gets zeros and not NaN.
        blind = mask.isneginf().all(-1, keepdim=True)
        shares = (scores + mask.masked_fill(blind, 0)).softmax(-1)
        return (self._dropout(shares, dropout_p) @ value).masked_fill(blind, 0)
