"""The choice of workers, and those of a Dask cluster that is already running."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from veilfed import SOFTWARE
from veilfed.errors import VeilfedError
from veilfed.simulation.workers import (
    LOST,
    LocalWorkers,
    Resident,
    Task,
    WorkerLost,
    Workers,
    guarded,
)

CONNECT_SECONDS, PATIENCE_SECONDS = 10, 120
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9A-Fa-f:]+\]):(?P<port>\d{1,5})")


def open_workers(jobs: int | None, scheduler: str | None) -> Workers:
    """A Dask scheduler's workers, or else `jobs` local processes (by default one a core)."""
    if scheduler is None:
        return LocalWorkers(jobs)
    if jobs is not None:
        raise VeilfedError("Give jobs or a scheduler, not both: a cluster has its own workers.")
    return DaskWorkers(scheduler)


class DaskWorkers:
    """The scheduler places tasks, and retries those of a lost worker. A resident is an actor."""

    def __init__(self, address: str) -> None:
        # Given no address, Dask would start a cluster of its own.
        found = _ADDRESS.fullmatch(address)
        if not found or not 0 < int(found["port"]) < 2**16:
            raise VeilfedError(
                f"{address!r} is not a scheduler's address, such as tcp://HOST:8786."
            )
        try:
            from distributed import Client
        except ImportError:
            raise VeilfedError("A scheduler needs Dask: pip install 'veilfed[dask]'.") from None
        # It logs a traceback for a lost scheduler, which we report in one line.
        logging.getLogger("distributed.batched").setLevel(logging.WARNING)
        self._address = address
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, TypeError) as error:
            raise VeilfedError(
                f"No Dask scheduler can be reached at {address}: {error}. Start it, or correct "
                "the address."
            ) from None

    def each(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        from distributed import KilledWorker, as_completed

        if not tasks:
            return
        with self._connected():
            futures = self._client.map(partial(guarded, SOFTWARE), tasks, pure=False)
            places = {future.key: place for place, future in enumerate(futures)}
            for future in as_completed(futures, loop=self._client.loop):
                try:
                    result = future.result()
                except (VeilfedError, KilledWorker) as error:
                    result = error if isinstance(error, VeilfedError) else WorkerLost(LOST)
                future.release()
                yield places[future.key], result

    def residents(self, most: int) -> list[Resident]:
        with self._connected():
            start = partial(self._client.submit, _Actor, actor=True, pure=False)
            futures = [start(workers=[name]) for name in sorted(self._client.nthreads())[:most]]
            return [partial(self._visit, future, future.result()) for future in futures]

    def close(self) -> None:
        self._client.close()

    def _visit(self, future: Any, actor: Any, function: Callable[..., Any]) -> Any:
        """The actor lives as long as its future. A call to a lost one would wait for ever."""
        with suppress(OSError, RuntimeError, CancelledError), self._client.as_current():
            call = actor.run(SOFTWARE, function)
            while future.status == "finished":
                with suppress(TimeoutError):
                    return call.result(timeout=1)
        raise WorkerLost(LOST)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            self._client.wait_for_workers(1, PATIENCE_SECONDS)
            yield
        except TimeoutError:
            raise VeilfedError(
                f"The scheduler has had no workers for {PATIENCE_SECONDS} seconds. Start some, "
                "and give the same command again."
            ) from None
        except (OSError, RuntimeError, CancelledError):
            raise VeilfedError(
                f"The Dask scheduler at {self._address} is gone. Start it and try again."
            ) from None


class _Actor:
    def __init__(self) -> None:
        self._stays: dict[str, Any] = {}

    def run(self, software: str, function: Callable[[dict[str, Any]], Any]) -> Any:
        return guarded(software, function, self._stays)
