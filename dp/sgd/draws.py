"""A model's random draws, from the cipher.

One more record shifts the draws of all that follow it. That is harmless only if nobody can guess
them, and torch's generator keeps just 32 bits of its seed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dp.errors import Unsupported
from dp.randomness import Randomness
from dp.sgd.attention import additive, multi_head_attention

LEVELS = 2**16
# What SELU gives for a very negative input, and alpha dropout for a dropped one.
SELU_FLOOR = -1.7580993408473766


class _SameDraws:
    """For checks: gives every record the same draws, through the code that training takes."""

    def bytes(self, count: int) -> bytes:
        return b"\xfe" * count  # dropout keeps every value

    def normal(self, count: int) -> np.ndarray:
        return np.full(count, 0.25)


SAME_DRAWS = cast(Randomness, _SameDraws())


class SecretDraws(TorchFunctionMode):
    """Covers dropout, attention, and uniform, normal and Bernoulli values.

    Any other draw still comes from torch, and the engine then runs one unit at a time.
    """

    def __init__(self, randomness: Randomness) -> None:
        super().__init__()
        self._randomness = randomness
        # How many values each draw took.
        self.sizes: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _STAND_INS:
            # A model's own generator is no better a secret than torch's.
            options = {name: value for name, value in kwargs.items() if name != "generator"}
            return _STAND_INS[func](self, *args, **options)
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

    def _count(self, shape: torch.Size) -> int:
        self.sizes.append(shape.numel())
        return shape.numel()

    def _mask(self, shape: torch.Size, p: float) -> Tensor:
        """Zero with chance `p`, and otherwise the value that makes its mean one."""
        draws = np.frombuffer(self._randomness.bytes(2 * self._count(shape)), "<u2")
        dropped = min(round(p * LEVELS), LEVELS - 1)
        factors = (draws >= dropped) * np.float32(LEVELS / (LEVELS - dropped))
        return torch.from_numpy(factors).view(shape)

    def _dropout(
        self,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        space: int = 0,
    ) -> Tensor:
        """With `space`, whole channels over that many axes are dropped."""
        if not training or not 0 < p < 1:
            return F.dropout(input, p, training, inplace)
        shape = input.shape
        if space:
            # Torch reads a missing axis as the batch's, except over two axes.
            leading = 1 if space != 2 and input.dim() == space + 1 else 2
            shape = torch.Size([*shape[:leading], *[1] * (input.dim() - leading)])
        mask = self._mask(shape, p).to(input)
        return input.mul_(mask) if inplace else input * mask

    def _alpha_dropout(
        self, input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
    ) -> Tensor:
        if not training or not 0 < p < 1:
            return F.alpha_dropout(input, p, training, inplace)
        dropped = self._mask(input.shape, p).to(input.device) == 0
        output = (input if inplace else input.clone()).masked_fill_(dropped, SELU_FLOOR)
        return output.sub_(p * SELU_FLOOR).mul_(((1 - p) * (1 + p * SELU_FLOOR**2)) ** -0.5)

    def _shares(self, like: Tensor) -> Tensor:
        if self._randomness is SAME_DRAWS:
            # Keeps a branch of stochastic depth, whether it tests `share < keep` or `share > drop`.
            return torch.full(like.shape, 0.499, device=like.device)
        # With float32's 24 bits, so that none rounds up to one.
        words = np.frombuffer(self._randomness.bytes(4 * self._count(like.shape)), "<u4") >> 8
        shares = torch.from_numpy(words.astype(np.float32) * np.float32(2.0**-24))
        return shares.view(like.shape).to(like.device)

    def _uniform(self, target: Tensor, start: float = 0, to: float = 1, **named: float) -> Tensor:
        start = named.get("from", start)
        return _filled(target, start + (to - start) * self._shares(target))

    def _normal(self, target: Tensor, mean: float = 0, std: float = 1) -> Tensor:
        values = torch.from_numpy(mean + std * self._randomness.normal(self._count(target.shape)))
        return _filled(target, values.view(target.shape))

    def _bernoulli_in_place(self, target: Tensor, p: float | Tensor = 0.5) -> Tensor:
        return _filled(target, self._shares(target) < p)

    def _bernoulli(self, input: Tensor, p: float | None = None) -> Tensor:
        return self._bernoulli_in_place(torch.empty_like(input), input if p is None else p)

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


def _filled(target: Tensor, values: Tensor) -> Tensor:
    target.detach().copy_(values)
    return target


def _fresh(empty: Callable[..., Tensor], fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda draws, *args, **kwargs: fill(draws, empty(*args, **kwargs))


_STAND_INS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.dropout: SecretDraws._dropout,
    F.dropout1d: partial(SecretDraws._dropout, space=1),
    F.dropout2d: partial(SecretDraws._dropout, space=2),
    F.dropout3d: partial(SecretDraws._dropout, space=3),
    F.alpha_dropout: SecretDraws._alpha_dropout,
    torch.rand: _fresh(torch.empty, SecretDraws._uniform),
    torch.rand_like: _fresh(torch.empty_like, SecretDraws._uniform),
    torch.randn: _fresh(torch.empty, SecretDraws._normal),
    torch.randn_like: _fresh(torch.empty_like, SecretDraws._normal),
    torch.bernoulli: SecretDraws._bernoulli,
    Tensor.bernoulli: SecretDraws._bernoulli,
    Tensor.bernoulli_: SecretDraws._bernoulli_in_place,
    Tensor.uniform_: SecretDraws._uniform,
    Tensor.normal_: SecretDraws._normal,
}
