"""The gradient of one parameter for every unit of a chunk, in the cheapest exact form.

Each form gives the units' squared norms and adds their weighted sum. Where rounding could make a
norm too small, it is raised by a bound on the error: a unit may be clipped a hair too much,
never too little.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from dp.sgd.kernels import add_product

# Squares below float32's range vanish, which matters when the other factor is huge.
UNDERFLOW = 1e-30
# Terms of a ghost norm can cancel; its error is relative to the sum of their sizes.
CANCELLATION = 1e-6
# Writing a value to memory and reading it twice costs about this many multiplications.
MEMORY_COST = 28
# Torch adds up squares one after another, which loses precision over a longer stretch.
LONGEST_SUM = 32_768


def squared_norms(values: Tensor) -> Tensor:
    """Over the last axis."""
    if values.shape[-1] <= LONGEST_SUM:
        return vector_norm(values, dim=-1).square_()
    rest = values.shape[-1] % LONGEST_SUM
    blocks = values[..., rest:].unflatten(-1, (-1, LONGEST_SUM))
    return squared_norms(blocks).sum(-1).add_(squared_norms(values[..., :rest]))


def ghost_is_cheaper(positions: int, outputs: int, inputs: int) -> bool:
    # Small Gram matrices run at half the speed of a unit's own product, and the one large product
    # for the sum at twice that speed.
    ghost = 2 * positions**2 * (outputs + inputs) + positions * outputs * inputs / 2
    return positions == 1 or ghost < (positions + MEMORY_COST) * outputs * inputs


def _zeroed(values: Tensor, keep: Tensor) -> Tensor:
    # Multiplying by zero would leave a NaN in place.
    return torch.where(keep.view(-1, *[1] * (values.dim() - 1)), values, 0)


def _add_flat(total: Tensor, flat: Tensor, channels_last: bool) -> None:
    target = total.movedim(1, -1) if channels_last else total
    target.add_(flat.view(target.shape))


@dataclass(slots=True)
class Dense:
    """Written out: (units, size). With `channels_last`, the parameter's axis 1 is stored last."""

    values: Tensor
    channels_last: bool = False

    def squares(self) -> Tensor:
        return squared_norms(self.values)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        _add_flat(total, factors @ self.values, self.channels_last)

    def only(self, keep: Tensor) -> Self:
        return replace(self, values=_zeroed(self.values, keep))

    def dense(self, shape: torch.Size) -> Tensor:
        if not self.channels_last:
            return self.values
        return self.values.view(-1, shape[0], *shape[2:], shape[1]).movedim(-1, 2).flatten(1)


@dataclass(slots=True)
class Outer:
    """A sum of outer products of (units, positions, outputs) and (units, positions, inputs).

    Its norm comes from two small Gram matrices, without the gradient ("ghost norm": Li et al.,
    ICLR 2022), and its sum from the same two tensors (Bu et al., ICML 2023).
    """

    gradients: Tensor
    inputs: Tensor
    channels_last: bool = False

    def squares(self) -> Tensor:
        gradients, inputs = self.gradients, self.inputs
        if inputs.shape[1] == 1:
            left = squared_norms(gradients).add_(UNDERFLOW)
            return left.mul_(squared_norms(inputs).add_(UNDERFLOW)).view(-1)
        left, right = gradients @ gradients.mT, inputs @ inputs.mT
        sizes = (left.diagonal(0, 1, 2) + UNDERFLOW) * (right.diagonal(0, 1, 2) + UNDERFLOW)
        error = sizes.sqrt().sum(1).square_().mul_(CANCELLATION)
        error.add_((left.diagonal(0, 1, 2) + right.diagonal(0, 1, 2)).sum(1), alpha=UNDERFLOW)
        return left.mul_(right).sum((1, 2)).clamp_(min=0).add_(error)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        gradients, inputs = self.gradients, self.inputs
        if gradients.shape[2] <= inputs.shape[2]:
            gradients = gradients * factors.view(-1, 1, 1)
        else:
            inputs = inputs * factors.view(-1, 1, 1)
        left, right = gradients.flatten(0, 1).T, inputs.flatten(0, 1)
        if self.channels_last:
            product = total.new_zeros(len(left), right.shape[1])
            add_product(product, left, right)
            _add_flat(total, product, channels_last=True)
        else:
            add_product(total.view(len(left), -1), left, right)

    def only(self, keep: Tensor) -> Self:
        gradients, inputs = _zeroed(self.gradients, keep), _zeroed(self.inputs, keep)
        return replace(self, gradients=gradients, inputs=inputs)

    def written_out(self) -> Dense:
        return Dense(torch.bmm(self.gradients.mT, self.inputs).flatten(1), self.channels_last)

    def dense(self, shape: torch.Size) -> Tensor:
        return self.written_out().dense(shape)

    def cheapest(self) -> "Outer | Dense":
        _, positions, outputs = self.gradients.shape
        return (
            self
            if ghost_is_cheaper(positions, outputs, self.inputs.shape[2])
            else self.written_out()
        )


@dataclass(slots=True)
class Lookups:
    """Rows of an embedding table: lookup i adds `scales[i]` times one of `gradients` to `ids[i]`.

    `gradients` is (units, positions, width), and `sources[i]` counts through its first two axes.
    """

    gradients: Tensor
    ids: Tensor
    sources: Tensor
    scales: Tensor
    table_rows: int

    def _keys(self) -> Tensor:
        return self.sources // self.gradients.shape[1] * self.table_rows + self.ids

    def _rows(self, scales: Tensor) -> Tensor:
        return self.gradients.flatten(0, 1).index_select(0, self.sources).mul_(scales[:, None])

    def squares(self) -> Tensor:
        units, positions, width = self.gradients.shape
        keys, places = self._keys().unique(return_inverse=True)
        owners, squares = keys // self.table_rows, self.gradients.new_zeros(units)
        if positions == 1:
            # One bag: every row of the gradient is a multiple of the same vector.
            multiples = self.scales.new_zeros(len(keys)).index_add_(0, places, self.scales)
            squares.index_add_(0, owners, multiples.square_()).add_(UNDERFLOW)
            return squares.mul_(squared_norms(self.gradients).view(-1).add_(UNDERFLOW))
        rows = self.gradients.new_zeros(len(keys), width)
        rows.index_add_(0, places, self._rows(self.scales))
        return squares.index_add_(0, owners, squared_norms(rows))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        scales = self.scales * factors[self.sources // self.gradients.shape[1]]
        total.index_add_(0, self.ids, self._rows(scales))

    def only(self, keep: Tensor) -> Self:
        scales = _zeroed(self.scales, keep[self.sources // self.gradients.shape[1]])
        return replace(self, gradients=_zeroed(self.gradients, keep), scales=scales)

    def dense(self, shape: torch.Size) -> Tensor:
        units = len(self.gradients)
        rows = self.gradients.new_zeros(units * self.table_rows, shape[1])
        return rows.index_add_(0, self._keys(), self._rows(self.scales)).view(units, -1)


UnitGradients = Dense | Outer | Lookups


def combine(uses: Sequence[UnitGradients], shape: torch.Size) -> UnitGradients:
    """One parameter's gradient over all its uses: the norm of a sum is not a sum of norms."""
    first = uses[0]
    if len(uses) == 1:
        return first.cheapest() if isinstance(first, Outer) else first
    outers = [use for use in uses if isinstance(use, Outer)]
    if len(outers) == len(uses) and len({use.channels_last for use in outers}) == 1:
        gradients = torch.cat([use.gradients for use in outers], 1)
        inputs = torch.cat([use.inputs for use in outers], 1)
        return Outer(gradients, inputs, outers[0].channels_last).cheapest()
    total = first.dense(shape)
    for use in uses[1:]:
        total = total + use.dense(shape)
    return Dense(total)


def add_clipped(
    parts: Sequence[tuple[UnitGradients, Tensor]], clip: float, weights: Tensor | None
) -> None:
    """Clip each unit's whole gradient and add it to the totals; `parts` pairs the two by parameter.

    A unit whose norm is not finite adds exactly zero.
    """
    norms = torch.stack([gradients.squares() for gradients, _ in parts]).sum(0).sqrt_()
    factors = norms.clamp(min=clip).reciprocal_().mul_(clip)
    if weights is not None:
        factors.mul_(weights)
    if not math.isfinite(norms.max().item()):
        keep = norms.isfinite()
        factors = _zeroed(factors, keep)
        parts = [(gradients.only(keep), total) for gradients, total in parts]
    for gradients, total in parts:
        gradients.add_to(total, factors)
