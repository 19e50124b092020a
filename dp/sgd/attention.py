"""`nn.MultiheadAttention` spelled out, so that the fast paths see its linear layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dp.errors import Unsupported


def additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return like.new_zeros(mask.shape).masked_fill_(mask, float("-inf"))


def _attend(
    projected: tuple[Tensor, ...],
    heads: int,
    dropout_p: float,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Mix queries, keys and values of shape (rows, positions, width)."""
    queries, keys, values = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in projected)

    mask = None
    if attn_mask is not None:
        mask = additive(attn_mask, queries)
        mask = mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask
    if key_padding_mask is not None:
        padding = additive(key_padding_mask, queries)[:, None, None]
        mask = padding if mask is None else mask + padding

    if need_weights:
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        shares = torch.softmax(scores if mask is None else scores + mask, -1)
        shares = F.dropout(shares, dropout_p)
        mixed, weights = shares @ values, shares.mean(1) if average_attn_weights else shares
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, dropout_p)
        weights = None
    return mixed.transpose(1, 2).flatten(2), weights


def multi_head_attention(
    run: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Stand in for `F.multi_head_attention_forward`. `run(function, *args)` makes a watched call.

    Sequences come and go as (positions, rows, width). `is_causal` only describes `attn_mask`.
    """
    if add_zero_attn or any(extra is not None for extra in (bias_k, bias_v, static_k, static_v)):
        raise Unsupported("attention with added keys has no rule")
    if query.dim() != 3:
        raise Unsupported("attention without a batch axis has no rule")
    if query is key and key is value and not use_separate_proj_weight:
        projected = run(F.linear, query.transpose(0, 1), in_weight, in_bias).chunk(3, -1)
    else:
        thirds = [slice(part * width, (part + 1) * width) for part in range(3)]
        separate = (q_proj_weight, k_proj_weight, v_proj_weight)
        projected = tuple(
            run(
                F.linear,
                source.transpose(0, 1),
                run(Tensor.__getitem__, in_weight, third) if weight is None else weight,
                None if in_bias is None else run(Tensor.__getitem__, in_bias, third),
            )
            for source, weight, third in zip((query, key, value), separate, thirds, strict=True)
        )
    mixed, weights = _attend(
        projected,
        heads,
        dropout_p if training else 0.0,
        key_padding_mask,
        need_weights,
        attn_mask,
        average_attn_weights,
    )
    return run(F.linear, mixed, out_weight, out_bias).transpose(0, 1), weights


class AttentionOfLayers(nn.Module):
    """The same attention from two `nn.Linear` on the plain layer's weights, for Opacus's hooks.

    Opacus 1.6's own attention layer computes another function when `batch_first` is set and there
    are several heads: it merges the heads without transposing them.
    """

    # Torch's transformer layers read these to choose their inference shortcut.
    in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, plain: nn.MultiheadAttention) -> None:
        super().__init__()
        self.batch_first, self.heads, self.dropout = (
            plain.batch_first,
            plain.num_heads,
            plain.dropout,
        )
        self.project = nn.Linear(plain.embed_dim, 3 * plain.embed_dim)
        self.project.weight, self.project.bias = plain.in_proj_weight, plain.in_proj_bias
        self.merge = nn.Linear(plain.embed_dim, plain.embed_dim)
        self.merge.weight, self.merge.bias = plain.out_proj.weight, plain.out_proj.bias

    @staticmethod
    def fits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.MultiheadAttention
            and layer.in_proj_weight is not None
            and layer.bias_k is None
            and not layer.add_zero_attn
        )

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        def rows_first(values: Tensor) -> Tensor:
            return values if self.batch_first else values.transpose(0, 1)

        thirds = {
            source: self.project(rows_first(source)).chunk(3, -1)
            for source in dict.fromkeys((query, key, value))
        }
        projected = (thirds[query][0], thirds[key][1], thirds[value][2])
        mixed, weights = _attend(projected, self.heads, self.dropout, **options)
        return rows_first(self.merge(mixed)), weights
