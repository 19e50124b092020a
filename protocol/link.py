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
    restarts: int  # how often a site has come back as another process

    def wait_for(self, enough: Callable[[frozenset[str]], bool], timeout: float) -> frozenset[str]:
        """Return the connected, idle sites as soon as they are enough, or when time is up."""

    def connected(self) -> frozenset[str]:
        """Unlike `wait_for`, this counts the sites that are still at work on a request."""

    def exchange(
        self, requests: Mapping[str, Packet], timeout: float, enough: int = 0
    ) -> Iterator[tuple[str, Packet]]:
        """Send each site its request, and yield whole replies as they come, at most one a site.

        A site that has not answered in time is left out, and so is a lost one: soon, once `enough`
        have answered. A reply's payload is valid only until the next reply is asked for, so memory
        does not grow with the number of sites.
        """

    def post(self, requests: Mapping[str, Packet]) -> None:
        """Send requests whose replies nobody waits for. Other sites can be asked meanwhile."""

    def arrivals(self, wait: bool) -> list[tuple[str, bytes | None]]:
        """The headers of the replies to posts, or None for a lost site. May wait a moment."""

    def dismiss(self, site: str, reason: str) -> None:
        """Tell a site that it may go."""

    def withdrawals(self) -> Mapping[str, bytes]:
        """The sites that have left the run, with their signatures."""

    def clock(self) -> dict[str, float]:
        """For the log: the time so far, where it is simulated."""
