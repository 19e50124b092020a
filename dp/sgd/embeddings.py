"""The rules for embedding tables. The padding row gets no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dp.sgd.calls import Call, Found, Unsupported, by_position
from dp.sgd.gradients import Lookups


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
        gradient = by_position(call, gradient.view(*input.shape, width), width)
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
        by_unit = by_position(call, gradient, weight.shape[1])
        lookups = Lookups(by_unit, ids, bags, scales.reshape(-1), len(weight))
        lookups = _without_padding(lookups, padding_idx)
        if mode == "mean":
            lookups.scales = lookups.scales / lookups.sources.bincount()[lookups.sources]
        yield weight, lookups

    return call.watch(output, found)
