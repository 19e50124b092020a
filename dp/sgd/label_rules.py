"""For each of torch's operators: which labels its outputs take from its inputs.

A rule may claim more dependence than there is, and never less. An operator without one is an
objection, so a gap here costs speed and not privacy.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

# A shared value is the same for all rows, but not known beforehand: a weight, or a draw.
CONSTANT, SHARED, FIRST_ROW = 0, 1, 2
# For outputs that only a backward pass should read. It clashes with every row.
BY_PRODUCT = 2**15 - 1
MEET = "lets records meet in a batch"

Labels = dict[str, Tensor]
Read = Callable[[Tensor], Tensor]


class Untraceable(Exception):
    """The text completes "the model ..."."""


def _names(text: str) -> set[str]:
    return set(text.split())


_SHAPE_ONLY = _names(
    "empty_like full_like new_empty new_empty_strided new_full new_ones new_zeros ones_like "
    "rand_like randint_like randn_like zeros_like"
)
# Beside those that torch tags as pointwise.
_POINTWISE = _names(
    "_prelu_kernel _to_copy bernoulli copy exponential fill floor_divide hardswish leaky_relu "
    "log_sigmoid_forward masked_fill native_dropout normal rrelu_with_noise tril triu uniform zero"
)
_POINTWISE_LOSSES = _names(
    "binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss "
    "soft_margin_loss"
)
# These only move values, so they can move labels.
_MOVES = _names("cat flip pixel_shuffle pixel_unshuffle repeat roll stack")
# Each output depends on the inputs along `dim` alone.
_ALONG_DIM = _names(
    "_fft_c2c _fft_c2r _fft_r2c _log_softmax _safe_softmax _softmax all amax amin aminmax any "
    "argmax argmin count_nonzero cummax cummin cumprod cumsum glu kthvalue linalg_vector_norm "
    "logcumsumexp logsumexp max mean median min nanmedian nansum norm prod sort std std_mean sum "
    "topk var var_mean"
)
_DEFAULT_LAST_DIM = _names("glu kthvalue sort topk")
# With "1d", "2d" or "3d" after them, these work within that many last axes.
_SPATIAL = (
    "_adaptive_avg_pool", "_upsample_", "adaptive_max_pool", "avg_pool", "max_pool",
    "reflection_pad", "replication_pad", "upsample_",
)  # fmt: skip


def output_labels(op: Any, given: dict[str, Any], outputs: list[Tensor], read: Read) -> list[Any]:
    """`given` holds the arguments by name. Each result can be broadcast to its output."""
    name = op.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    given = {key: value for key, value in given.items() if key != "out"}
    labels = {key: read(value) for key, value in given.items() if isinstance(value, Tensor)}
    if name in _SHAPE_ONLY:
        return [SHARED if name.startswith("rand") else CONSTANT]
    if name in _MOVES:
        moved: Any = labels or {"tensors": [read(part) for part in given["tensors"]]}
        return [op.overloadpacket(*(given | moved).values())]
    if name in _RULES:
        found = _RULES[name](given, labels, read)
        found = found if isinstance(found, list) else [found]
        return found + [BY_PRODUCT] * (len(outputs) - len(found))
    if torch.Tag.pointwise in op.tags or name in _POINTWISE or _is_pointwise_in_place(op, name):
        found = _join(*labels.values())
    elif name in _POINTWISE_LOSSES:
        found = _join(*labels.values())
        found = _whole(found) if given.get("reduction", 1) else found
    elif name in _ALONG_DIM and len(labels) == 1:
        found = _over(labels["self"], given.get("dim", -1 if name in _DEFAULT_LAST_DIM else None))
        found = found if found.dim() == outputs[0].dim() else found.reshape(outputs[0].shape)
    elif name.startswith(_SPATIAL) and (axes := [n for n in (1, 2, 3) if f"{n}d" in name]):
        found = _over(labels["self"], range(-axes[0], 0))
    else:
        raise Untraceable(f"calls {name}, which is not known to keep records apart")
    return [found if output.numel() else CONSTANT for output in outputs]


def _is_pointwise_in_place(op: Any, name: str) -> bool:
    """Torch tags only some of the operators that work in place."""
    plain = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None)
    return op._schema.is_mutable and plain is not None and torch.Tag.pointwise in plain.tags


def _checked(merged: Tensor, parts: Iterable[Tensor]) -> Tensor:
    if any(((part != merged) & (part >= FIRST_ROW)).any() for part in parts):
        raise Untraceable(MEET)
    return merged


def _compact(labels: Tensor) -> Tensor:
    """Without the copies that broadcasting made."""
    return labels[tuple(slice(1 if stride == 0 else None) for stride in labels.stride())]


def _join(*parts: Tensor) -> Tensor:
    """The label of a value that depends on one value of each part."""
    parts = tuple(map(_compact, parts))
    return _checked(reduce(torch.maximum, parts), parts) if len(parts) > 1 else parts[0]


def _over(labels: Tensor, dims: int | Iterable[int] | None = None) -> Tensor:
    """The label of a value that depends on all along these axes, which stay with length 1."""
    axes = [dims] if isinstance(dims, int) else list(dims or range(labels.dim()))
    compact = _compact(labels)
    merged = _checked(compact.amax(axes, keepdim=True), [compact])
    reduced = {axis % max(labels.dim(), 1) for axis in axes}
    return merged.expand([1 if at in reduced else size for at, size in enumerate(labels.shape)])


def _whole(labels: Tensor) -> Tensor:
    return _over(labels).reshape(())


def _with_weights(found: Tensor, labels: Labels, *others: str) -> Tensor:
    """Joined with all of each argument but the `others`: a layer's weights."""
    return _join(found, *(_whole(part) for key, part in labels.items() if key not in others))


def _layer(dims: Callable[[Any, int], Iterable[int]]) -> Callable[..., Tensor]:
    """A rule for a layer that mixes its input along some axes."""

    def rule(given: Any, labels: Labels, read: Read) -> Tensor:
        source = labels["input"]
        axes = list(dims(given, source.dim()))
        return _with_weights(_over(source, axes) if axes else source, labels, "input")

    return rule


def _batch_norm_axes(given: Any, axes: int) -> Iterable[int]:
    return [axis for axis in range(axes) if axis != 1 and given["training"]]


def _product(given: Any, labels: Labels, read: Read) -> Tensor:
    *added, left, right = labels.values()
    if right.dim() == 1:
        return _join(_over(left, -1)[..., 0], _whole(right), *added)
    return _join(_over(left, -1), _over(right, -2), *added)


def _attention(given: Any, labels: Labels, read: Read) -> Tensor:
    """Over the heads, the positions and the width."""
    return _join(*(_over(part, range(-min(part.dim(), 3), 0)) for part in labels.values()))


def _recurrent(given: Any, labels: Labels, read: Read) -> list[Tensor]:
    """Sequences are (positions, rows, width), and states (rows, width)."""
    states = (_over(labels[key], -1) for key in ("hx_", "cx_"))
    found = _join(_over(labels["input"], (0, 2))[0], *states)
    return [_with_weights(found, labels, "input", "hx_", "cx_")] * 3


def _embedding(given: Any, labels: Labels, read: Read) -> Tensor:
    return _with_weights(labels["indices"][..., None], labels, "indices")


def _embedding_bag(given: Any, labels: Labels, read: Read) -> Tensor:
    if labels["offsets"].any():
        raise Untraceable(MEET)
    each = [key for key in ("indices", "per_sample_weights") if key in labels]
    lookups = _join(*(labels[key] for key in each)).expand(given["indices"].shape)
    count = len(given["offsets"]) - given.get("include_last_offset", False)
    places = torch.arange(len(lookups), device=lookups.device)
    bags = torch.bucketize(places, given["offsets"][1:count].long(), right=True)
    found = lookups.new_zeros(count).scatter_reduce_(0, bags, lookups, "amax")
    _checked(found[bags], [lookups])
    return _with_weights(found[:, None], labels, *each)


def _nll_loss(given: Any, labels: Labels, read: Read) -> Tensor:
    classes = min(labels["self"].dim() - 1, 1)
    found = _join(_over(labels["self"], classes).squeeze(classes), labels["target"])
    return _with_weights(_whole(found) if given["reduction"] else found, labels, "self", "target")


def _gather(given: Any, labels: Labels, read: Read) -> Tensor:
    source, dim, chooser = labels["self"], given["dim"], labels["index"]
    if chooser.any():
        source = _over(source, dim).expand(source.shape)
    return _join(source.gather(dim, given["index"]), chooser)


def _scatter(given: Any, labels: Labels, read: Read) -> Tensor:
    return _join(*(_over(part, given["dim"]) for part in labels.values()))


def _index_select(given: Any, labels: Labels, read: Read) -> Tensor:
    indices = [None] * (given["dim"] % labels["self"].dim()) + [given["index"].reshape(-1)]
    return _index({"indices": indices}, labels, read)


def _index(given: Any, labels: Labels, read: Read) -> Tensor:
    """An index that is not constant could have chosen any value along its axis."""
    source, indices = labels["self"], given["indices"]
    open_axes = [at for at, index in enumerate(indices) if index is not None and read(index).any()]
    if open_axes and any(index is not None and index.itemsize == 1 for index in indices):
        raise IndexError("a mask may cover several axes")
    reachable = _over(source, open_axes).expand(source.shape) if open_axes else source
    found = [torch.ops.aten.index(reachable, indices)]
    for axis in open_axes:
        # Looking an index's labels up in a table of all labels lays them out as the result is.
        chooser = read(indices[axis])
        table = torch.arange(int(chooser.max()) + 1, dtype=torch.int16, device=source.device)
        shape = [len(table) if at == axis else size for at, size in enumerate(source.shape)]
        table = table.view(-1, *[1] * (source.dim() - axis - 1)).expand(shape)
        lookup = [chooser.long() if at == axis else index for at, index in enumerate(indices)]
        found.append(torch.ops.aten.index(table, lookup))
    return _join(*found)


def _masked_put(given: Any, labels: Labels, read: Read) -> Tensor:
    """`x[mask] = number`."""
    target, (mask, *more) = labels["self"], given["indices"]
    if more or mask.dtype != torch.bool or labels["values"].numel() != 1:
        raise IndexError("only one value under one mask has a rule")
    chooser = read(mask)[(..., *[None] * (target.dim() - mask.dim()))]
    return _join(target, chooser, _whole(labels["values"]))


_RULES: dict[str, Callable[[Any, Labels, Read], Any]] = {
    **dict.fromkeys(_names("addmm addmv baddbmm bmm dot mm mv"), _product),
    **dict.fromkeys(_names("scatter scatter_add scatter_reduce"), _scatter),
    **dict.fromkeys(_names("nll_loss_forward nll_loss2d_forward"), _nll_loss),
    **dict.fromkeys(_names("_embedding_bag _embedding_bag_forward_only"), _embedding_bag),
    **dict.fromkeys(_names("cudnn_batch_norm native_batch_norm"), _layer(_batch_norm_axes)),
    **dict.fromkeys(_names("convolution native_group_norm"), _layer(lambda _, n: range(1, n))),
    **{
        f"_scaled_dot_product_{kind}": _attention
        for kind in _names("cudnn_attention efficient_attention flash_attention")
    },
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_linear_pointwise": lambda given, labels, _: _with_weights(
        _over(labels["X"], -1), labels, "X"
    ),
    "constant_pad_nd": lambda given, labels, _: torch.constant_pad_nd(labels["self"], given["pad"]),
    "embedding": _embedding,
    "gather": _gather,
    "index": _index,
    "index_put": _masked_put,
    "index_select": _index_select,
    "mkldnn_rnn_layer": _recurrent,
    "native_layer_norm": _layer(lambda given, _: range(-len(given["normalized_shape"]), 0)),
}
