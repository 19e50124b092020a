"""The coordinator as a process: listen, run the rounds, and hand out the model."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dp.ledger import Entry
from dp.randomness import Randomness
from protocol.addresses import Address
from protocol.server import Server, check_coordinator
from protocol.switchboard import RECONNECT_GRACE_SECONDS
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.connection import check_seconds, settings_for
from veilfed.deployment.home import Home, Place, running_in
from veilfed.deployment.logs import EventFile, events_to
from veilfed.deployment.rosters import agree, spoken
from veilfed.deployment.status import CutNotices, Status, reporting, spending, weighing
from veilfed.errors import VeilfedError
from veilfed.federation.coordinator.attendance import Patience
from veilfed.federation.coordinator.coordinator import Coordinator
from veilfed.federation.coordinator.record import Checkpoint
from veilfed.federation.job import Job, job_for
from veilfed.federation.protection import protection_for
from veilfed.plan.loading import PlanSource
from veilfed.workloads.base import Metrics, State
from veilfed.workloads.studies.selection import filtered

LOGGED_FIELDS = ("round", "attempt", "reason", "test")

log = logging.getLogger(__name__)


def run_coordinator(
    plan: PlanSource,
    roster: Place,
    *,
    out: Place,
    listen: str,
    test: Any = None,
    deadline: float = Patience.reply,
    gather: float = Patience.gather,
    wait: float = Patience.quorum,
    end_now: bool = False,
    model: Any = None,
    loss: Any = None,
    home: Place | None = None,
    on_listening: Callable[[Address], None] = lambda address: None,
    on_attempt: Callable[[Entry], None] = lambda entry: None,
) -> dict[str, Any]:
    """Run the rounds into the folder `out`, and return the summary. Called again, it resumes.

    `test` is public data to score the model on. In seconds: a site has `deadline` to answer,
    training included; all sites have `gather` to turn up at the start and at the end; and the
    run stops after `wait` with too few. `end_now` runs no more rounds, and hands out the model
    as it stands.
    """
    check_seconds(deadline=deadline, gather=gather, wait=wait)
    identity, agreement, address = (
        Home.at(home).identity,
        agree(plan, roster, RunFolder(Path(out))),
        Address.parse(listen),
    )
    check_coordinator(identity, agreement.roster)
    job = job_for(agreement, model, loss)
    evaluate, folder = None if test is None else evaluator_for(job, test), RunFolder(Path(out))
    if end_now and not Checkpoint.load(folder.checkpoint)[0].rounds_done:
        raise VeilfedError(f"{folder.path} holds no finished round, so there is no run to end.")
    settings = settings_for(agreement, protection_for(job).payload_limit())
    folder.open_for(agreement)
    latest: Status = {}
    notices = CutNotices()

    def attempted(entry: Entry) -> None:
        fields = {key: entry[key] for key in LOGGED_FIELDS if entry.get(key) is not None}
        if entry.get("validation_accuracy") is not None:
            fields |= _progress(coordinator)
        log.info("round done" if entry["outcome"] == "done" else "attempt failed", extra=fields)
        if "test" in fields:
            latest["test"] = fields["test"]
        for site in entry.get("weights", ()):
            notices.follow(site, coordinator.members[site].release)
        on_attempt(entry)

    with running_in(folder), events_to(EventFile(folder)):
        coordinator = Coordinator(
            job,
            identity,
            folder,
            Randomness.system(),
            patience=Patience(deadline, gather, wait),
            evaluate=evaluate,
            on_attempt=attempted,
        )
        grace = min(deadline, RECONNECT_GRACE_SECONDS)
        with (
            Server(
                identity, settings, address, folder.path, grace, job.terms.quorum.cohort
            ) as server,
            reporting(folder, lambda: _status(job, coordinator, server) | latest),
        ):
            where = {"address": str(server.address), "digest": spoken(agreement.digest)}
            log.info("listening", extra=where | {"rounds_done": coordinator.rounds_done})
            on_listening(server.address)
            if end_now:
                coordinator.end("the organiser ended it")
            summary = coordinator.run(server.link)
            latest["state"] = summary["status"]
            log.info(summary["status"], extra={"rounds": summary["rounds"]})
            server.close(goodbye=summary["reason"])
    return summary


def evaluator_for(job: Job, test: Any) -> Callable[[State], Metrics]:
    from veilfed.data.loading import load_records

    if not job.terms.coordinator_sees_sums:
        raise VeilfedError(
            "With encryption the coordinator never sees the model, so it cannot test it. "
            "Leave --test out; progress then comes from the sites' noised counts."
        )
    plan = job.plan
    return job.workload.tester(filtered(plan, lambda task: load_records(test, task, plan.folder)))


def _progress(coordinator: Coordinator) -> Status:
    if (accuracy := coordinator.accuracy) is None:
        return {}
    interval = {key: value for key, value in accuracy.items() if key != "value"}
    return {"validation_accuracy": accuracy["value"], "validation_interval": interval}


def _status(job: Job, coordinator: Coordinator, server: Server) -> Status:
    awaited = set(coordinator.waiting_for) - server.link.wait_for(bool, 0)
    return {
        "role": "coordinator",
        "address": str(server.address),
        "round": coordinator.rounds_done,
        "rounds": job.plan.rounds,
        "connected": sorted(server.link.connected()),
        "waiting_for": sorted(awaited | server.link.missed()),
        "withdrawn": coordinator.withdrawn,
        **_progress(coordinator),
        "sites": {
            site: spending(job.plan, member.spend, member.releases) | weighing(member.release)
            for site, member in coordinator.members.items()
        },
    }
