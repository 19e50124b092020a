"""The sizes of chunk in which, on this machine, a unit's result owes nothing to its place.

Kernels round by a tensor's shape and by a row's place in it, differently in each build of torch,
and weights can be crafted to magnify that. So a size is used only after made-up units have given
the same bits in every place of it as they give in the *usual* size.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dp.sgd.batch import Batch, Chunk
from dp.sgd.objective import stop_if_out_of_memory

MADE_UP_ROWS = 8
# Sizes have this many significant bits, so that few need a check and little is padding.
SIZE_BITS = 4
# Fewer rows go to other kernels in most builds, and are not worth a check.
LEAST_ROWS = 8
# One value can round alike by luck, so cheap chunks are tried more often.
LEAST_TRIALS, MOST_TRIALS = 2, 8


@dataclass
class _Family:
    """What is known for units with one number of rows."""

    sizes: list[int]
    usual: int = 1
    verdicts: dict[int, bool] = field(default_factory=dict)
    checksums: dict[int, list[int]] = field(default_factory=dict)


@dataclass
class ChunkSizes:
    """`checksums` gives a row for each unit of a chunk. Told to trace it, it may give None instead.

    All arguments must be public. A size is checked when it is first needed.
    """

    checksums: Callable[[Chunk, bool], Tensor | None]
    made_up: Batch
    most_rows: int
    usual_rows: int
    row_multiple: int = 1
    # With only the usual size in use, no step waits for a check that its own size brought about.
    usual_only: bool = False
    _families: dict[tuple[int, int], _Family] = field(default_factory=dict)

    def usual(self, rows_per_unit: int = 1) -> int:
        """The units in a usual chunk: 1 if no larger size passes."""
        return self._family(rows_per_unit).usual

    def split(self, units: int, rows_per_unit: int = 1) -> Iterator[tuple[int, int, int]]:
        """For each chunk: its first unit, the one after its last, and the size to fill it up to."""
        family, start = self._family(rows_per_unit), 0
        while left := units - start:
            size = family.usual
            if size > 1 and not self.usual_only:
                wanted = math.ceil(left / math.ceil(left / family.sizes[-1]))
                larger = [each for each in family.sizes if each >= wanted]
                tried = [each for each in larger if each < size] or larger[:1]
                size = next((s for s in tried if self._passes(family, s, rows_per_unit)), size)
            yield start, start + min(size, left), size
            start += min(size, left)

    def _family(self, rows_per_unit: int) -> _Family:
        key = rows_per_unit, torch.get_num_threads()
        if key not in self._families:
            family = _Family(self._sizes(rows_per_unit))
            units = self.usual_rows / rows_per_unit
            pieces = math.ceil(units / max(family.sizes, default=1))
            first = min((size for size in family.sizes if size * pieces >= units), default=0)
            for size in (size for size in reversed(family.sizes) if size <= first):
                family.checksums.clear()
                if self._passes(family, size, rows_per_unit):
                    family.usual = size
                    break
            self._families[key] = family
        return self._families[key]

    def _sizes(self, rows_per_unit: int) -> list[int]:
        most = self.most_rows // rows_per_unit
        multiple = self.row_multiple // math.gcd(self.row_multiple, rows_per_unit)
        multiple = min(multiple, 1 << max(most.bit_length() - 1, 0))
        sizes = [
            size
            for size in range(multiple, most + 1, multiple)
            if size > 1 and size % (1 << max(size.bit_length() - SIZE_BITS, 0)) == 0
        ]
        return [size for size in sizes if size * rows_per_unit >= LEAST_ROWS] or sizes[-1:]

    def _passes(self, family: _Family, size: int, rows_per_unit: int) -> bool:
        if size not in family.verdicts:
            try:
                family.verdicts[size] = self._check(family, size, rows_per_unit)
            except Exception as error:  # whatever the user's code makes of this size
                stop_if_out_of_memory(error)
                family.verdicts[size] = False
        return family.verdicts[size]

    def _check(self, family: _Family, size: int, rows_per_unit: int) -> bool:
        pool, is_first = len(self.made_up), not family.checksums
        trials = min(max(2 * self.most_rows // (size * rows_per_unit), LEAST_TRIALS), MOST_TRIALS)
        # The usual size must see each made-up unit, in more places than one.
        trials = max(trials, math.ceil(3 * pool / size) * is_first)
        generator = torch.Generator().manual_seed(size)
        deals = math.ceil(trials * size / pool)
        order = torch.cat([torch.randperm(pool, generator=generator) for _ in range(deals)])
        for trial, units in enumerate(order[: trials * size].view(trials, size)):
            rows = ((units[:, None] + torch.arange(rows_per_unit)) % pool).flatten().tolist()
            found = self.checksums(Chunk(self.made_up.rows(rows), size, None), trial == 0)
            if found is None:
                return False
            for unit, row in zip(units.tolist(), found.view(size, -1).tolist(), strict=True):
                if family.checksums.setdefault(unit, row) != row:
                    return False
        return True
