"""Other processes that do a simulation's work. They are sent JSON and bytes, never objects."""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Protocol, Self

from veilfed import SOFTWARE
from veilfed.errors import VeilfedError

MAX_WORKERS = 1024
PATIENCE_SECONDS = 120

_LENGTH = struct.Struct("<Q")
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

Part = bytes | memoryview


class WorkerLost(VeilfedError):
    """The worker ended before it answered."""


@dataclass(frozen=True)
class Message:
    fields: dict[str, Any]
    parts: Sequence[Part] = ()

    def to_bytes(self) -> bytes:
        head = json.dumps([self.fields, [memoryview(part).nbytes for part in self.parts]]).encode()
        return b"".join([_LENGTH.pack(len(head)), head, *self.parts])

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        start = _LENGTH.size + _LENGTH.unpack_from(raw)[0]
        fields, sizes = json.loads(raw[_LENGTH.size : start])
        parts = []
        for size in sizes:
            # Copied, since arrays are laid over parts and want them aligned.
            parts.append(raw[start : start + size])
            start += size
        return cls(fields, parts)


class Workers(Protocol):
    def present(self) -> list[str]:
        """The names of the workers there now. One that was lost may return under a new name."""

    def call(self, worker: str, request: bytes) -> bytes:
        """Wait for one worker's answer, or raise WorkerLost. One call a worker at a time."""

    def close(self) -> None: ...


def open_workers(jobs: int | None, scheduler: str | None) -> Workers:
    """A Dask scheduler's workers, or else `jobs` local processes (by default one a core)."""
    if scheduler is None:
        return LocalWorkers(_cores() if jobs is None else jobs)
    if jobs is not None:
        raise VeilfedError("Give jobs or a scheduler, not both: a cluster has its own workers.")
    from veilfed.simulation.cluster import DaskWorkers

    return DaskWorkers(scheduler)


def wait_for_workers(workers: Workers) -> list[str]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (present := workers.present()):
        if time.monotonic() > deadline:
            raise VeilfedError(
                f"The scheduler has had no workers for {PATIENCE_SECONDS} seconds. Start some, "
                "and give the same command again."
            )
        time.sleep(0.2)
    return present


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def ask(
    workers: Workers, worker: str, task: str, fields: dict[str, Any], parts: Sequence[Part] = ()
) -> Message:
    """Have a worker do one of `worker_main`'s tasks. An error there is raised here."""
    request = Message({"task": task, "software": SOFTWARE, **fields}, parts)
    answer = Message.from_bytes(workers.call(worker, request.to_bytes()))
    if "error" in answer.fields:
        raise VeilfedError(answer.fields["error"])
    return answer


def write_frame(pipe: IO[bytes], content: bytes) -> None:
    pipe.write(_LENGTH.pack(len(content)))
    pipe.write(content)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    head = pipe.read(_LENGTH.size)
    if len(head) == _LENGTH.size:
        (size,) = _LENGTH.unpack(head)
        if len(content := pipe.read(size)) == size:
            return content
    raise EOFError


class LocalWorkers:
    """Fresh interpreters on pipes, each started by its first call and again after a loss.

    Unlike multiprocessing's, they do not import the caller's script, and they end when it does.
    """

    def __init__(self, count: int) -> None:
        if not 1 <= count <= MAX_WORKERS:
            raise VeilfedError(f"The number of jobs is {count}. Give 1 to {MAX_WORKERS:,}.")
        self._names = [f"process {number}" for number in range(1, count + 1)]
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="veilfed-", ignore_cleanup_errors=True)

    def present(self) -> list[str]:
        return self._names

    def call(self, worker: str, request: bytes) -> bytes:
        if worker not in self._names:
            raise WorkerLost("The workers were stopped.")
        if worker not in self._processes:
            self._processes[worker] = subprocess.Popen(
                # -P keeps a user's own dp.py in the working folder off the import path.
                [sys.executable, "-P", "-m", "veilfed.simulation.worker_main"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ONE_THREAD | {"TMPDIR": self._scratch.name},
            )
        process = self._processes[worker]
        assert process.stdin and process.stdout
        try:
            write_frame(process.stdin, request)
            return read_frame(process.stdout)
        except (EOFError, OSError, ValueError):
            self._end(worker)
            raise WorkerLost(
                f"Worker {worker} ended unexpectedly, perhaps out of memory."
            ) from None

    def close(self) -> None:
        self._names = []
        for worker in list(self._processes):
            self._end(worker)
        self._scratch.cleanup()

    def _end(self, worker: str) -> None:
        if process := self._processes.pop(worker, None):
            # Leaving the block closes the pipes and waits.
            with suppress(OSError), process:
                process.kill()
