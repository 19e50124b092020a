"""Other processes that do a simulation's work: loky's on this machine, or a Dask cluster's.

Both libraries pickle what passes between the user's own processes. No peer or file is read so.
"""

import logging
import os
import queue
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

from veilfed import SOFTWARE
from veilfed.errors import VeilfedError, one_kind_of_error

MAX_WORKERS = 1024
# A task that takes its worker down this often is the cause, and counts as failed.
MAX_LOSSES = 3
LOST = "A worker ended unexpectedly, perhaps out of memory."

_ENVIRONMENT = dict.fromkeys(
    # The last keeps a user's own dp.py in the working folder off the import path.
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONSAFEPATH"),
    "1",
)
# torch's thread count and generator belong to the process, and a Dask worker may have threads.
_ONE_AT_A_TIME = threading.Lock()

Task = Callable[[], Any]
# Runs a function on one worker, with a dict that stays there. Raises WorkerLost if it is gone.
Resident = Callable[[Callable[[dict[str, Any]], Any]], Any]


class WorkerLost(VeilfedError):
    pass


class Workers(Protocol):
    def each(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """As they finish: a task's place, and its result or its VeilfedError."""

    def residents(self, most: int) -> list[Resident]: ...

    def close(self) -> None: ...


def guarded(software: str, task: Callable[..., Any], *arguments: Any) -> Any:
    """Runs on a worker. Whatever goes wrong comes back as a VeilfedError."""
    import torch

    if software != SOFTWARE:
        raise VeilfedError(f"A worker runs {SOFTWARE}, not {software}. Install the same on all.")
    with _ONE_AT_A_TIME:
        # Sums then run in one order, so a result does not depend on the machine's cores.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with one_kind_of_error():
                return task(*arguments)
        except VeilfedError as error:
            raise VeilfedError(str(error)) from None
        except Exception:  # a user's own model or strategy can raise anything
            raise VeilfedError(traceback.format_exc(limit=-5)) from None
        finally:
            torch.set_num_threads(threads)


class ThisProcess:
    """For tasks that hold a user's own objects, which another process may be unable to rebuild."""

    def each(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        logger = logging.getLogger("veilfed")
        for place, task in enumerate(tasks):
            # As on a worker, every run does not repeat the warnings about the data.
            level = logger.level
            logger.setLevel(logging.ERROR)
            try:
                result = guarded(SOFTWARE, task)
            except VeilfedError as error:
                result = error
            finally:
                logger.setLevel(level)
            yield place, result

    def close(self) -> None:
        pass


class LocalWorkers:
    """An executor for each process, so that a loss is known to be one task's."""

    def __init__(self, count: int | None) -> None:
        count = cpu_count() if count is None else count
        if not 1 <= count <= MAX_WORKERS:
            raise VeilfedError(f"The number of jobs is {count}. Give 1 to {MAX_WORKERS:,}.")
        self._scratch = tempfile.TemporaryDirectory(prefix="veilfed-", ignore_cleanup_errors=True)
        self._executors: dict[int, ProcessPoolExecutor] = {}
        self._count, self._lock = count, threading.Lock()

    def each(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for worker in range(self._count):
            free.put(worker)

        def run(place: int) -> tuple[int, Any]:
            worker = free.get()
            try:
                for _ in range(MAX_LOSSES):
                    with suppress(WorkerLost):
                        return place, self._call(worker, tasks[place])
                return place, WorkerLost(LOST)
            except VeilfedError as error:
                return place, error
            finally:
                free.put(worker)

        threads = ThreadPoolExecutor(self._count)
        try:
            for future in as_completed(threads.submit(run, place) for place in range(len(tasks))):
                yield future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # or Ctrl-C would wait for the rest

    def residents(self, most: int) -> list[Resident]:
        return [partial(self._call, n, _with_what_stays) for n in range(min(most, self._count))]

    def close(self) -> None:
        with self._lock:
            self._count = 0
        for executor in list(self._executors.values()):
            executor.shutdown(kill_workers=True)
        self._scratch.cleanup()

    def _call(self, worker: int, *task: Any) -> Any:
        with self._lock:
            if worker >= self._count:
                raise VeilfedError("The workers were stopped.")
            if worker not in self._executors:
                settings = _ENVIRONMENT | {"TMPDIR": self._scratch.name}
                self._executors[worker] = ProcessPoolExecutor(1, initializer=_start, env=settings)
            future = self._executors[worker].submit(guarded, SOFTWARE, *task)
        try:
            return future.result()
        except BrokenProcessPool:
            self._executors.pop(worker).shutdown()
            raise WorkerLost(LOST) from None


_stays: dict[str, Any] = {}


def _with_what_stays(function: Callable[[dict[str, Any]], Any]) -> Any:
    return function(_stays)


def _start() -> None:
    # Ctrl-C, warnings about the data and standard output are the parent's.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("veilfed").addHandler(logging.NullHandler())
    os.dup2(2, 1)

    def end_with(parent: psutil.Process) -> None:
        parent.wait()
        os._exit(0)

    threading.Thread(target=end_with, args=[psutil.Process(os.getppid())], daemon=True).start()
