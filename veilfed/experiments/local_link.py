"""The in-process transport: the same packets as over gRPC, delivered by a call."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from protocol import rounds_pb2 as wire
from protocol.link import Packet

# Returns None where the site does not answer.
Handler = Callable[[Packet], Packet | None]

# Shorter calls are mostly Python, and only fight for the interpreter's lock in threads.
WORTH_A_THREAD_SECONDS = 0.0015


class LocalLink:
    """Sums are exact and each site has its own streams, so threads never change a result."""

    def __init__(self, sites: Mapping[str, Handler], threads: int = 1) -> None:
        self._sites, self._threads = sites, threads
        self._names = frozenset(sites)
        self._seconds: dict[str | None, float] = {}
        self._pool = ThreadPoolExecutor(threads)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def wait_for(self, enough: Callable[[frozenset[str]], bool], timeout: float) -> frozenset[str]:
        return self._names

    def exchange(
        self, requests: Mapping[str, Packet], timeout: float
    ) -> Iterator[tuple[str, Packet]]:
        if not requests:
            return
        step = wire.Request.FromString(next(iter(requests.values())).header).WhichOneof("step")
        slow = self._seconds.get(step, 0) > WORTH_A_THREAD_SECONDS or (
            step in ("inbox", "notes") and step not in self._seconds
        )
        calls = self._in_threads if slow and self._threads > 1 else self._in_turn
        seconds = 0.0
        for site, reply, spent in calls(requests):
            seconds += spent
            if reply is not None:
                yield site, reply
        self._seconds[step] = seconds / len(requests)

    def _call(self, site: str, request: Packet) -> tuple[str, Packet | None, float]:
        start = time.thread_time()
        reply = self._sites[site](request)
        return site, reply, time.thread_time() - start

    def _in_turn(
        self, requests: Mapping[str, Packet]
    ) -> Iterator[tuple[str, Packet | None, float]]:
        return (self._call(site, request) for site, request in requests.items())

    def _in_threads(
        self, requests: Mapping[str, Packet]
    ) -> Iterator[tuple[str, Packet | None, float]]:
        """Only a few replies wait at a time, so memory does not grow with the cohort."""
        running: deque[Future[tuple[str, Packet | None, float]]] = deque()
        for site, request in requests.items():
            running.append(self._pool.submit(self._call, site, request))
            if len(running) > 4 * self._threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
