"""A link to simulated sites that live in worker processes."""

import io
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import numpy as np

from protocol.keys import Identity
from protocol.link import Packet
from veilfed.agreement.agreement import Agreement
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.federation.outcome import Outcome
from veilfed.simulation.workers import Message, Part, WorkerLost, Workers, ask, wait_for_workers

# Sites in one call. It bounds the replies held in memory, whatever the cohort's size.
SITES_A_CALL = 16

Call = Callable[[str, list[str]], Message]


def pack_records(records: Records) -> bytes:
    inputs = records.inputs
    arrays: dict[str, Any] = (
        {f"x_{k}": v for k, v in inputs.items()} if isinstance(inputs, dict) else {"x": inputs}
    )
    if records.persons is not None:
        arrays["persons"] = records.persons
    file = io.BytesIO()
    np.savez(file, targets=records.targets, **arrays)
    return file.getvalue()


def unpack_records(content: Part) -> Records:
    with np.load(io.BytesIO(content), allow_pickle=False) as file:
        named = {name[2:]: file[name] for name in file.files if name.startswith("x_")}
        return Records(named or file["x"], file["targets"], file.get("persons"))


class SpreadLink:
    """Each site stays with one worker, which holds its records, ledger and memory."""

    def __init__(
        self, workers: Workers, agreement: Agreement, on_finish: Callable[[str, Outcome], None]
    ) -> None:
        self._workers, self._agreement, self._on_finish = workers, agreement, on_finish
        self._key = secrets.token_hex(16)
        self._busy: set[str] = set()
        sizes = agreement.roster.sizes
        self._used = wait_for_workers(workers)[: len(sizes)]
        self._names, self._threads = frozenset(sizes), ThreadPoolExecutor(len(self._used))
        # Dealt by size, so that each worker gets its part of the large sites.
        by_size = sorted(sizes, key=sizes.__getitem__)
        self._home = {site: self._used[at % len(self._used)] for at, site in enumerate(by_size)}

    def place(self, identities: Mapping[str, Identity], records: Mapping[str, Records]) -> None:
        agreement, begun = self._agreement, set()
        whole = {
            "plan": agreement.plan_json,
            "roster": agreement.roster.to_json(),
            "files": dict(agreement.files),
            "seed": agreement.seed,
            "folder": str(agreement.folder.absolute()),
        }

        def host(worker: str, sites: list[str]) -> Message:
            fields = {"identities": [identities[site].to_json() for site in sites]}
            first = {} if worker in begun else {"agreement": whole}
            begun.add(worker)
            parts = [pack_records(records[site]) for site in sites]
            return ask(self._workers, worker, "host", {"key": self._key, **fields, **first}, parts)

        for _ in self._on_each_worker(list(records), host):
            pass

    def wait_for(self, enough: Callable[[frozenset[str]], bool], timeout: float) -> frozenset[str]:
        return self._names

    def exchange(
        self, requests: Mapping[str, Packet], timeout: float
    ) -> Iterator[tuple[str, Packet]]:
        def deliver(worker: str, sites: list[str]) -> Message:
            # Sites are mostly sent the same model, which then travels once.
            payloads = {id(requests[site].payload): requests[site].payload for site in sites}
            places = {site: list(payloads).index(id(requests[site].payload)) for site in sites}
            parts = [*(requests[site].header for site in sites), *payloads.values()]
            return ask(self._workers, worker, "deliver", {"key": self._key, "sites": places}, parts)

        for answer in self._on_each_worker(list(requests), deliver):
            parts = iter(answer.parts)
            for site, rounds, has_personal in answer.fields["finished"]:
                model = np.frombuffer(next(parts), answer.fields["dtype"])
                personal = np.frombuffer(next(parts), np.float32) if has_personal else None
                self._on_finish(site, Outcome(rounds, model, personal))
            for site in answer.fields["answered"]:
                yield site, Packet(bytes(next(parts)), next(parts))

    def close(self) -> None:
        """Free the sites on workers that outlive this simulation, without waiting for busy ones."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in set(self._used) - self._busy:
            with suppress(VeilfedError):
                ask(self._workers, worker, "leave", {"key": self._key})

    def _on_each_worker(self, sites: list[str], call: Call) -> Iterator[Message]:
        queues: dict[str, deque[str]] = {worker: deque() for worker in self._used}
        for site in sites:
            queues[self._home[site]].append(site)
        running: dict[Future[Message], str] = {}

        def send(worker: str) -> None:
            if count := min(SITES_A_CALL, len(queues[worker])):
                batch = [queues[worker].popleft() for _ in range(count)]
                self._busy.add(worker)
                running[self._threads.submit(call, worker, batch)] = worker

        for worker in self._used:
            send(worker)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker = running.pop(future)
                try:
                    answer = future.result()
                except WorkerLost as error:
                    raise VeilfedError(
                        f"{error} Its sites went with it. The same seed repeats the simulation."
                    ) from None
                self._busy.discard(worker)
                send(worker)
                yield answer
