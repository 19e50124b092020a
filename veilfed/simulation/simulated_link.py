"""What all simulated links share: every site is always there, and time is only counted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping

from protocol import rounds_pb2 as wire
from protocol.link import Packet
from veilfed.federation.steps import Step

# Sums of durations that should be equal differ by less than this.
SAME_TIME = 1e-9


class SimulatedLink(ABC):
    """A site of speed 1 makes an update in one unit of time. Messages and sums take none."""

    restarts = 0

    def __init__(self, sites: Collection[str]) -> None:
        self._names = frozenset(sites)
        self._speeds: Mapping[str, float] = {}
        self._now, self._trains_ahead = 0.0, False
        self._posted: dict[str, tuple[float, Packet]] = {}

    def set_speeds(self, speeds: Mapping[str, float]) -> None:
        self._speeds = speeds

    @abstractmethod
    def deliver(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Packet]]:
        """The replies of the sites that answer."""

    def wait_for(self, enough: Callable[[frozenset[str]], bool], timeout: float) -> frozenset[str]:
        return self._names

    def connected(self) -> frozenset[str]:
        return self._names

    def exchange(
        self, requests: Mapping[str, Packet], timeout: float, enough: int = 0
    ) -> Iterator[tuple[str, Packet]]:
        if not requests:
            return iter(())
        if self._speeds and not self._trains_ahead and step_of(requests) == Step.VECTOR.request:
            self._now += max(map(self._duration, requests))
        return self.deliver(requests)

    def post(self, requests: Mapping[str, Packet]) -> None:
        self._trains_ahead = True
        self._posted |= {s: (self._now + self._duration(s), requests[s]) for s in requests}

    def arrivals(self, wait: bool) -> list[tuple[str, bytes | None]]:
        if wait and self._posted:
            self._now = max(self._now, min(due for due, _ in self._posted.values()))
        sites = [site for site, (due, _) in self._posted.items() if due <= self._now + SAME_TIME]
        requests = {site: self._posted.pop(site)[1] for site in sites}
        replies = {site: reply.header for site, reply in self.deliver(requests)} if sites else {}
        return [(site, replies.get(site)) for site in sites]

    def clock(self) -> dict[str, float]:
        return {"simulated_time": round(self._now, 6)} if self._speeds else {}

    def dismiss(self, site: str, reason: str) -> None:
        return

    def withdrawals(self) -> Mapping[str, bytes]:
        return {}

    def _duration(self, site: str) -> float:
        return 1 / self._speeds.get(site, 1.0)


def step_of(requests: Mapping[str, Packet]) -> str | None:
    return wire.Request.FromString(next(iter(requests.values())).header).WhichOneof("step")
