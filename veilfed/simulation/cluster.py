"""The workers of a Dask cluster that is already running."""

import logging
import re
import warnings
from concurrent.futures import CancelledError

from veilfed.errors import VeilfedError
from veilfed.simulation.worker_main import serve
from veilfed.simulation.workers import WorkerLost

CONNECT_SECONDS = 10
_CHECK_SECONDS = 1
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9A-Fa-f:]+\]):(?P<port>\d{1,5})")


class DaskWorkers:
    """Each call goes to one named worker, since a worker may hold simulated sites."""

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
        # It logs a traceback for a lost scheduler, which `present` reports in one line.
        logging.getLogger("distributed.batched").setLevel(logging.WARNING)
        self._address = address
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, TypeError) as error:
            raise VeilfedError(
                f"No Dask scheduler can be reached at {address}: {error}. Start it, or correct "
                "the address."
            ) from None

    def present(self) -> list[str]:
        try:
            if self._client.status == "running":
                return sorted(self._client.nthreads())
        except (OSError, RuntimeError, AttributeError, CancelledError):
            pass  # Which one comes depends on how far the client has got in closing.
        raise VeilfedError(
            f"The Dask scheduler at {self._address} is gone. Start it and try again."
        )

    def call(self, worker: str, request: bytes) -> bytes:
        from distributed import KilledWorker

        self.present()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            future = self._client.submit(serve, request, workers=[worker], pure=False)
        try:
            # A task tied to a lost worker would wait for ever.
            while True:
                try:
                    return bytes(future.result(timeout=_CHECK_SECONDS))
                except TimeoutError:
                    if worker not in self.present():
                        break
        except (KilledWorker, CancelledError, OSError):
            pass
        finally:
            future.release()
        raise WorkerLost(f"The worker at {worker} was lost.")

    def close(self) -> None:
        self._client.close()
