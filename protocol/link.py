"""How a coordinator reaches its sites, whatever carries the bytes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Packet:
    """A small serialised message, and the model or vector that goes with it."""

    header: bytes
    payload: bytes | memoryview = b""

    def __len__(self) -> int:
        return len(self.header) + memoryview(self.payload).nbytes


class Link(Protocol):
    def wait_for(self, enough: Callable[[frozenset[str]], bool], timeout: float) -> frozenset[str]:
        """Return the connected sites as soon as they are enough, or when time is up."""

    def exchange(
        self, requests: Mapping[str, Packet], timeout: float
    ) -> Iterator[tuple[str, Packet]]:
        """Send each site its request, and yield whole replies as they come, at most one a site.

        A site that has not answered in time is left out. A reply's payload is valid only until
        the next reply is asked for, so memory does not grow with the number of sites.
        """
