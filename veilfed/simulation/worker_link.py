"""A link to simulated sites that live in worker processes."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from protocol.keys import Identity
from protocol.link import Packet
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.pinned_files import pinned_files
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.federation.job import job_for
from veilfed.federation.steps import answer_both
from veilfed.simulation.simulated_link import SimulatedLink
from veilfed.simulation.sites import handler_for, simulated_site
from veilfed.simulation.workers import WorkerLost, Workers
from veilfed.workloads.base import Outcome

# Sites in one call. It bounds the replies held in memory, whatever the cohort's size.
SITES_A_CALL = 16

Stays = dict[str, Any]


class WorkerLink(SimulatedLink):
    """Each site stays with one worker, which holds its records, ledger and memory."""

    def __init__(
        self, workers: Workers, agreement: Agreement, on_finish: Callable[[str, Outcome], None]
    ) -> None:
        sizes, self._on_finish = agreement.roster.sizes, on_finish
        self._agreement = replace(agreement, folder=agreement.folder.absolute())
        self._residents = workers.residents(len(sizes))
        super().__init__(sizes)
        self._threads = ThreadPoolExecutor(len(self._residents))
        # Dealt by size, so that each worker gets its part of the large sites.
        by_size = sorted(sizes, key=sizes.__getitem__)
        self._home = {site: at % len(self._residents) for at, site in enumerate(by_size)}

    def place(self, identities: Mapping[str, Identity], records: Mapping[str, Records]) -> None:
        sites = {site: (identities[site].to_json(), records[site]) for site in records}
        for _ in self._on_each_worker(partial(_host, self._agreement), sites):
            pass

    def deliver(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Packet]]:
        for replies, finished in self._on_each_worker(_deliver, requests):
            for site, outcome in finished.items():
                self._on_finish(site, outcome)
            yield from replies.items()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _on_each_worker(
        self, function: Callable[..., Any], work: Mapping[str, Any]
    ) -> Iterator[Any]:
        own = [[s for s in work if self._home[s] == at] for at in range(len(self._residents))]
        for start in range(0, max(map(len, own)), SITES_A_CALL):
            calls = [
                self._threads.submit(
                    resident, partial(function, {site: work[site] for site in part})
                )
                for resident, sites in zip(self._residents, own, strict=True)
                if (part := sites[start : start + SITES_A_CALL])
            ]
            try:
                yield from (call.result() for call in as_completed(calls))
            except WorkerLost as error:
                raise VeilfedError(
                    f"{error} Its sites went with it. The same seed repeats the simulation."
                ) from None


def _host(agreement: Agreement, sites: Mapping[str, tuple[str, Records]], stays: Stays) -> None:
    if not stays:
        if pinned_files(agreement.plan) != agreement.files:
            raise VeilfedError(
                f"A worker has other files in {agreement.folder} than the plan was run with. "
                "Put the plan's folder on a file system that all workers share."
            )
        # The folder goes when the worker drops this dict.
        scratch = tempfile.TemporaryDirectory(prefix="veilfed-")
        stays.update(job=job_for(agreement), scratch=scratch, handlers={}, finished={})
    for name, (identity, records) in sites.items():
        on_finish, scratch = partial(stays["finished"].__setitem__, name), stays["scratch"]
        site = simulated_site(
            stays["job"], Identity.from_json(identity), records, Path(scratch.name), on_finish
        )
        stays["handlers"][name] = handler_for(stays["job"], site)


def _deliver(
    requests: Mapping[str, Packet], stays: Stays
) -> tuple[dict[str, Packet], dict[str, Outcome]]:
    replies = {
        site: Packet(reply.header, bytes(reply.payload))
        for site, request in requests.items()
        if (reply := answer_both(stays["handlers"][site], request)) is not None
    }
    return replies, {site: stays["finished"].pop(site) for site in list(stays["finished"])}
