"""The running total that a coordinator keeps in place of the sites' vectors."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from secure_agg.errors import PeerError
from secure_agg.masks import Mask, apply_masks
from secure_agg.session import Summand

Buffer = bytes | bytearray | memoryview | np.ndarray


class Total(Protocol):
    def add(self, site: str, upload: Buffer) -> None:
        """Add all of an upload, or raise PeerError and add none of it."""

    def packed(self) -> bytes | memoryview:
        """In the form of an upload, and valid until the total changes."""

    def finish(self, masks: Sequence[Mask]) -> np.ndarray | bytes:
        """Apply the masks that cancel those still in the total, and return it."""


class PlainTotal:
    def __init__(self, summand: Summand) -> None:
        self._total = np.zeros(summand.size, summand.dtype)

    def add(self, site: str, upload: Buffer) -> None:
        raw = np.frombuffer(upload, np.uint8)
        if raw.size != self._total.nbytes:
            raise PeerError(
                f"The masked vector of {site} has {raw.size} bytes, not {self._total.nbytes}."
            )
        self._total += raw.view(self._total.dtype)

    def packed(self) -> memoryview:
        return self._total.data.cast("B")

    def finish(self, masks: Sequence[Mask]) -> np.ndarray:
        apply_masks(self._total, masks)
        return self._total
