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

from dp.sgd.cuda import add_at
from dp.sgd.kernels import add_product, aligned

# Squares below float32's range vanish, which matters when the other factor is huge.
UNDERFLOW = 1e-30
ROUNDING = 2.0**-24
# A ghost norm whose square could be off by more than this share is taken again in float64.
MOST_ERROR = 1e-3
# Such a square is raised by this share of its terms' size, so that after clipping no term is
# over a thousand clips, and large enough to round away other units in the sum.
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


def _ghost_squares(gradients: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Each unit's squared norm, and what that would be if no terms cancelled."""
    left, right = gradients @ gradients.mT, inputs @ inputs.mT
    lengths = [(gram.diagonal(0, 1, 2) + UNDERFLOW).sqrt_() for gram in (left, right)]
    sizes = (lengths[0] * lengths[1]).sum(1).square_()
    return left.mul_(right).sum(2).sum(1), sizes


def checksums(values: Tensor) -> Tensor:
    """For each slice along the first axis, a number that changes with any of its bits."""
    words = values.contiguous().view(torch.int32 if values.itemsize % 4 == 0 else torch.uint8)
    return words[..., None].flatten(1).sum(1, dtype=torch.int32)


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

    def checksums(self) -> Tensor:
        return checksums(self.values)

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
        squares, sizes = _ghost_squares(gradients, inputs)
        # The worst that rounding can do: it grows with the length of each product and sum.
        error = sizes * (
            ROUNDING * (gradients.shape[2] + inputs.shape[2] + 2 * inputs.shape[1] + 2)
        )
        doubtful = (error > squares * MOST_ERROR).nonzero().view(-1)
        if len(doubtful):
            exact, _ = _ghost_squares(gradients[doubtful].double(), inputs[doubtful].double())
            squares[doubtful], error[doubtful] = exact.float(), sizes[doubtful] * CANCELLATION
        return squares.add_(error)

    def checksums(self) -> Tensor:
        return checksums(self.gradients) + checksums(self.inputs)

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
        values = torch.bmm(self.gradients.mT, aligned(self.inputs))[..., : self.inputs.shape[2]]
        return Dense(values.flatten(1), self.channels_last)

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
class TableRows:
    """The rows of an embedding table that each unit touches: `values[i]` at row `ids[i]`.

    Each pair of owner and row occurs once. Large lookups that cancel within a unit would
    otherwise pass its clip, and round away the other units' share of the sum.
    """

    values: Tensor
    ids: Tensor
    owners: Tensor
    units: int

    def squares(self) -> Tensor:
        squares = self.values.new_zeros(self.units)
        return add_at(squares, self.owners, squared_norms(self.values))

    def checksums(self) -> Tensor:
        sums = self.values.new_zeros(self.units, dtype=torch.int32)
        return sums.index_add_(0, self.owners, checksums(self.values))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        add_at(total, self.ids, self.values * factors.index_select(0, self.owners)[:, None])

    def only(self, keep: Tensor) -> Self:
        return replace(self, values=_zeroed(self.values, keep[self.owners]))

    def dense(self, shape: torch.Size) -> Tensor:
        tables = self.values.new_zeros(self.units, *shape)
        tables[self.owners, self.ids] = self.values
        return tables.flatten(1)


UnitGradients = Dense | Outer | TableRows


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
) -> int:
    """Clip each unit's whole gradient and add it to the totals; `parts` pairs the two by parameter.

    A unit whose norm is not finite adds exactly zero. Returns how many did, of those with weight.
    """
    norms = torch.stack([gradients.squares() for gradients, _ in parts]).sum(0).sqrt_()
    factors = norms.clamp(min=clip).reciprocal_().mul_(clip)
    if weights is not None:
        factors.mul_(weights)
    left_out = 0
    if not math.isfinite(norms.max().item()):
        keep = norms.isfinite()
        left_out = int((~keep if weights is None else ~keep & (weights > 0)).sum())
        factors = _zeroed(factors, keep)
        parts = [(gradients.only(keep), total) for gradients, total in parts]
    for gradients, total in parts:
        gradients.add_to(total, factors)
    return left_out
