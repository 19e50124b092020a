"""The rules for embedding tables. The padding row gets no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dp.errors import Unsupported
from dp.sgd.calls import Call, Found, by_position
from dp.sgd.cuda import add_at
from dp.sgd.gradients import TableRows


def _table_rows(
    gradients: Tensor,
    ids: Tensor,
    sources: Tensor,
    scales: Tensor | None,
    table_rows: int,
) -> TableRows:
    """Lookup i adds `scales[i]` times vector `sources[i]` of (units, positions, width) to a row."""
    units, positions, width = gradients.shape
    keys, places = (sources // positions * table_rows + ids).unique(return_inverse=True)
    owners, vectors = keys // table_rows, gradients.flatten(0, 1)
    if positions == 1 and scales is not None:
        # One bag: every row is a multiple of the same vector.
        multiples = add_at(scales.new_zeros(len(keys)), places, scales)
        values = vectors.index_select(0, owners).mul_(multiples[:, None])
    else:
        terms = vectors.index_select(0, sources)
        terms = terms if scales is None else terms.mul_(scales[:, None])
        values = add_at(gradients.new_zeros(len(keys), width), places, terms)
    return TableRows(values, keys - owners * table_rows, owners, units)


def _not_padding(ids: Tensor, padding_idx: int | None, table_rows: int) -> Tensor:
    if padding_idx is None:
        return torch.arange(len(ids), device=ids.device)
    return (ids != padding_idx % table_rows).nonzero().view(-1)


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
        kept = _not_padding(ids, padding_idx, table_rows)
        yield weight, _table_rows(gradient, ids.index_select(0, kept), kept, None, table_rows)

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
        kept = _not_padding(ids, padding_idx, len(weight))
        if offsets is None:
            bags = kept // input.shape[1]
        else:
            bags = torch.bucketize(kept, offsets[1 : len(gradient)].long(), right=True)
        if per_sample_weights is not None:
            scales = per_sample_weights.reshape(-1)[kept]
        elif mode == "mean":
            scales = bags.bincount().to(gradient).reciprocal_().index_select(0, bags)
        else:
            scales = gradient.new_ones(len(kept))
        by_unit = by_position(call, gradient, weight.shape[1])
        yield weight, _table_rows(by_unit, ids.index_select(0, kept), bags, scales, len(weight))

    return call.watch(output, found)
