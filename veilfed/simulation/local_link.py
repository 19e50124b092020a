"""The in-process transport: the same packets as over gRPC, delivered by a call."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from protocol.link import Packet
from veilfed.federation.steps import Handler, answer_both
from veilfed.simulation.simulated_link import SimulatedLink, step_of

Answer = tuple[str, Packet | None]

# Short calls are mostly Python, and in threads only fight for the interpreter's lock. Between
# these two lengths of a call, in seconds, both ways are tried and the faster is kept.
NEVER_IN_THREADS, ALWAYS_IN_THREADS = 0.001, 0.05
TRIES = 2


class LocalLink(SimulatedLink):
    """Sums are exact and each site has its own streams, so threads never change a result."""

    def __init__(self, sites: Mapping[str, Handler], threads: int = 1) -> None:
        super().__init__(sites)
        self._sites, self._threads = sites, threads
        # By step and by whether it ran in threads: the seconds for each site, in the first tries.
        self._tries: defaultdict[tuple[str | None, bool], list[float]] = defaultdict(list)
        self._pool = ThreadPoolExecutor(threads)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def deliver(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Packet]]:
        step = step_of(requests)
        threaded, start = self._threads > 1 and self._threads_help(step), time.perf_counter()
        for site, reply in (self._in_threads if threaded else self._in_turn)(requests):
            if reply is not None:
                yield site, reply
        if len(self._tries[step, threaded]) < TRIES:
            self._tries[step, threaded].append((time.perf_counter() - start) / len(requests))

    def _threads_help(self, step: str | None) -> bool:
        threaded, in_turn = self._tries[step, True], self._tries[step, False]
        if len(threaded) < TRIES:
            return min(threaded, default=NEVER_IN_THREADS) >= NEVER_IN_THREADS
        if min(threaded) >= ALWAYS_IN_THREADS:
            return True
        return len(in_turn) == TRIES and min(threaded) < min(in_turn)

    def _call(self, site: str, request: Packet) -> Answer:
        return site, answer_both(self._sites[site], request)

    def _in_turn(self, requests: Mapping[str, Packet]) -> Iterator[Answer]:
        return (self._call(site, request) for site, request in requests.items())

    def _in_threads(self, requests: Mapping[str, Packet]) -> Iterator[Answer]:
        """Only a few replies wait at a time, so memory does not grow with the cohort."""
        running: deque[Future[Answer]] = deque()
        for site, request in requests.items():
            running.append(self._pool.submit(self._call, site, request))
            if len(running) > 4 * self._threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
